// Runs a tool loop and then a plain turn with Vercel's AI SDK, and prints what happened as JSON.
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [baseURL, apiKey] = process.argv.slice(2);
const asked = [];
const inputs = [];
const recording = (url, options) => {
  inputs.push(JSON.parse(options.body).input);
  return fetch(url, options);
};
const model = createOpenAI({ baseURL, apiKey, fetch: recording })("granite");
const settings = { model, temperature: 0, maxOutputTokens: 60, maxRetries: 0 };
const get_temperature = tool({
  description: "Returns the current temperature in a city.",
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => {
    asked.push(city);
    return "24 degrees";
  },
});

const messages = [{ role: "user", content: "What is the temperature in Lima?" }];
const first = streamText({ ...settings, messages, tools: { get_temperature }, stopWhen: stepCountIs(3) });
const answer = await first.text;
messages.push(...(await first.response).messages, { role: "user", content: "Which city did I ask about?" });
const second = await generateText({ ...settings, messages });
console.log(JSON.stringify({ asked, answers: [answer, second.text], inputs }));

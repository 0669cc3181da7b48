// Both pages start with this script. Every URL is relative, so that they work under any prefix.
"use strict";
const UNREACHABLE = "The server can't be reached.";
const byId = (id) => document.getElementById(id);

/** Makes an element. A child that is a string stays text, whatever it holds. */
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function show(target, text, kind = "") {
  if (target.textContent !== text) target.textContent = text; // A screen reader repeats each change.
  for (const each of ["good", "bad"]) target.classList.toggle(each, each === kind);
}

/** Sends a request. If it gets no reply, the error says so in plain words. */
async function send(path, key, options = {}) {
  if (/[^ -~]/.test(key)) throw new Error("That key has a character that a header cannot carry.");
  const headers = { "content-type": "application/json" };
  if (key) headers.authorization = `Bearer ${key}`;
  try {
    return await fetch(path, { ...options, headers, cache: "no-store" });
  } catch {
    throw new Error(UNREACHABLE);
  }
}

/** Returns the message in an error's body, which may be OpenAI's, Anthropic's, KServe's or a proxy's. */
function errorMessage(status, body) {
  try {
    const { error } = JSON.parse(body), message = error.message ?? error;
    if (typeof message === "string") return message;
  } catch { /* A proxy's own page is not worth showing. */ }
  return [502, 503, 504].includes(status) ? UNREACHABLE : `The server answered with status ${status}.`;
}

/** Yields a reply's text as it arrives. */
async function* pieces(response) {
  if (!response.body) return;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const lost = () => { throw new Error("The connection was lost."); };
  for (let piece; !(piece = await reader.read().catch(lost)).done; ) yield piece.value;
}

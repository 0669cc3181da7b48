"""OpenAI's API, with vLLM's extensions to it and llmserve's own."""

"""Runs a file of requests in OpenAI's batch format against a server, for `llmserve batch`."""

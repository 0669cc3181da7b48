"""Serves OpenAI's API, with vLLM's extensions and llmserve's. `routes.py` lists the routes."""

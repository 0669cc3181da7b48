"""Writes models into a Triton model repository, for `llmserve package`."""

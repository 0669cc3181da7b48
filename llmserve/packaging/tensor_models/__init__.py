"""`llmserve package` for the models that take tensors, and pipelines of them."""

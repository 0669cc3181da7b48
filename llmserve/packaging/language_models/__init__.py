"""One module for each kind of model that `llmserve package` writes."""

"""TensorRT-LLM's contracts: its core model, the text models around that, and its LLM API."""

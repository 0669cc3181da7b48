"""Runs a model on TensorRT-LLM's LLM API, with its PyTorch backend."""

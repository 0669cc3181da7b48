"""Serves KServe's v2 protocol, with Triton's binary tensors, configs and statistics."""

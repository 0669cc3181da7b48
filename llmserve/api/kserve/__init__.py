"""KServe's v2 protocol, with Triton's extensions for binary tensors, configs and statistics."""

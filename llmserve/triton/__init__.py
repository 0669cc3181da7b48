"""Finding, supervising and calling a Triton. Knows tensors, not prompts."""

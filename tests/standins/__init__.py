"""These models stand in for the backends that need a GPU or NVIDIA's images.

They run under a real Triton, declare their contracts' tensors, and have the originals' quirks.
"""

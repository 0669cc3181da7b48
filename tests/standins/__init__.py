"""Stand-ins for the backends that cannot run without a GPU, or without NVIDIA's images.

They run under a real Triton, declare their contracts' tensors, and have the originals' traps.
"""

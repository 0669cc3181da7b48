"""The OpenAI-compatible front door to NVIDIA Triton Inference Server.

The public interface is the `llmserve` command and its HTTP routes. `__version__` is the whole
public Python API. Triton's stub imports this file, so it must import nothing.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]

"""Stands in for TensorRT-LLM 1.2's LLM API, which needs a GPU, by running transformers on a CPU.

It follows what upstream's source does, including what that ignores or gets wrong. A comment that
begins with "Trap" marks each behaviour that a client has to work around.
"""

from tensorrt_llm.llmapi.llm import LLM
from tensorrt_llm.version import __version__

__all__ = ["LLM", "__version__"]

"""Lists the engines. To add one, write its module in `engines/` and add a line to `ENGINES`."""

import pkgutil
from typing import NamedTuple


class EngineEntry(NamedTuple):
    """Names an engine's code without importing it, so that the frontend can read the table."""

    module: str
    """This module in `engines/` defines `async def load(spec: ModelSpec) -> Engine`."""
    options: str | None = None
    """This `module:Class` in `engines/` is the msgspec struct that `model.json` is parsed into.

    `llmserve doctor` imports it, so its module must not import torch or vLLM. If there is none,
    the keys are vLLM's own engine arguments.
    """
    requires: str | None = None
    """The engine cannot run without this package."""
    extra: str | None = None
    """This extra of llmserve provides that package."""
    installer: str | None = None
    """If the package cannot share llmserve's environment, the extra is for running this command."""
    uses_gpu: bool = False
    """A promotion checks that two versions of such a model fit in GPU memory."""

    @property
    def how_to_install(self) -> str:
        extra = f"install llmserve's '{self.extra}' extra (pip install \".[{self.extra}]\")"
        if self.installer:
            return f"{extra}, run `{self.installer} DIR`, and pass --engine-python DIR/bin/python"
        return f"{extra}, or pass --engine-python"

    def option_names(self) -> set[str]:
        options = pkgutil.resolve_name(f"llmserve.worker.engines.{self.options}")
        return {*options.__struct_fields__, "enable_lora"}  # `ModelSpec` itself reads that one.


ENGINES = {
    "vllm": EngineEntry("vllm", requires="vllm", extra="vllm", uses_gpu=True),
    "tensorrt-llm": EngineEntry(
        "tensorrt_llm.loading",
        "tensorrt_llm.options:Options",
        requires="tensorrt_llm",
        extra="tensorrt-llm",
        installer="llmserve-install-tensorrt-llm",
        uses_gpu=True,
    ),
    "transformers": EngineEntry(
        "transformers.loading", "transformers.options:Options", requires="torch", extra="cpu"
    ),
    "synthetic": EngineEntry("synthetic", "synthetic:Options"),
}

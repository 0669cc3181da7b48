"""Adds LoRA adapters to a running vLLM, and removes them."""

import asyncio
import itertools
import re
from pathlib import Path

from safetensors import safe_open
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.v1.engine.async_llm import AsyncLLM

from llmserve.worker.spec import LoadError

_PROJECTION = re.compile(
    r"base_model\.model\.model\.layers\.(?P<layer>\d+)\.(self_attn|mlp)\."
    r"((?P<reads>q|k|v|gate|up)_proj\.lora_A|(o|down)_proj\.lora_B)\.weight"
)


class VllmAdapters:
    def __init__(self, llm: AsyncLLM, requests: dict[str, LoRARequest]) -> None:
        """`requests` has the adapters that are loaded, and the engine looks tasks' up in it."""
        self._llm = llm
        self._requests = requests
        self._numbers = itertools.count(len(requests) + 1)  # vLLM caches weights by number.
        self._adding = asyncio.Lock()

    @classmethod
    def of(cls, llm: AsyncLLM, requests: dict[str, LoRARequest]) -> "VllmAdapters | None":
        """Returns None if LoRA is off, or if some workers could not read this machine's files."""
        parallel = llm.vllm_config.parallel_config
        is_spread = (
            parallel.nnodes > 1
            or parallel.data_parallel_size_local < parallel.data_parallel_size
            or "ray" in (parallel.distributed_executor_backend, parallel.data_parallel_backend)
        )
        return cls(llm, requests) if llm.vllm_config.lora_config and not is_spread else None

    async def add(self, id_: str, folder: Path) -> None:
        await asyncio.to_thread(self._check_shapes, folder)
        async with self._adding:
            room = self._llm.vllm_config.lora_config.max_loras - 1
            if current_platform.is_cpu() and len(self._requests) >= room:  # See `vllm_config.py`.
                raise LoadError(f"on a CPU, max_loras leaves room for only {room} adapters")
            request = LoRARequest(id_, next(self._numbers), str(folder))
            try:
                await self._llm.add_lora(request)
            except Exception:
                await self._llm.remove_lora(request.lora_int_id)  # It may have taken a slot.
                raise
            self._requests[id_] = request

    async def remove(self, id_: str) -> None:
        await self._llm.remove_lora(self._requests[id_].lora_int_id)
        del self._requests[id_]

    def _check_shapes(self, folder: Path) -> None:
        """vLLM would pad an adapter for a narrower model, and skip layers that it does not have."""
        config = self._llm.model_config
        width, depth = config.get_hidden_size(), config.get_total_num_hidden_layers()
        with safe_open(folder / "adapter_model.safetensors", "pt") as weights:
            if not (keys := weights.keys()):
                raise LoadError("it has no weights")
            for found in filter(None, map(_PROJECTION.fullmatch, keys)):
                shape = weights.get_slice(found[0]).get_shape()
                if shape[1 if found["reads"] else 0] != width or int(found["layer"]) >= depth:
                    raise LoadError(f"'{found[0]}' does not fit: it was trained for another model")

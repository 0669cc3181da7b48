"""Applies LoRA adapters in PEFT's format per token, so that one batch can mix them."""

import asyncio
import json
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from transformers.utils.hub import cached_file

from llmserve.worker.spec import LoadError

_UNSUPPORTED = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "alora_invocation_tokens",
    "layer_replication",
)
_PREFIX, _DOWN, _UP = "base_model.model.", ".lora_A.weight", ".lora_B.weight"


class _Update(NamedTuple):
    down: torch.Tensor
    up: torch.Tensor
    """This is already scaled by alpha over the rank."""


class Adapters:
    """PEFT can mix adapters by row, but a continuous batch is a single row of packed tokens."""

    def __init__(self, model: torch.nn.Module, sources: Mapping[str, str]) -> None:
        self._thread = threading.local()
        self._model = model
        self._updates: dict[str, dict[torch.nn.Module, _Update]] = {}
        for name, source in sources.items():
            try:
                self._updates[name] = dict(_read(model, source))
            except (OSError, ValueError, LookupError, AttributeError) as error:
                raise LoadError(f"cannot use the adapter '{name}': {error}") from error

    def hook_layers(self) -> None:
        """Hooks every linear layer, since a hook cannot be added safely once the model runs."""
        for layer in self._model.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.register_forward_hook(self._hook(layer))

    async def add(self, id_: str, folder: Path) -> None:
        # A thread that stayed would keep an idle OpenMP team, which slows the generating one.
        thread = ThreadPoolExecutor(1)
        reading = thread.submit(lambda: dict(_read(self._model, str(folder))))
        thread.shutdown(wait=False)
        if not (updates := await asyncio.wrap_future(reading)):
            raise LoadError("it has no weights")
        self._updates[id_] = updates

    async def remove(self, id_: str) -> None:
        del self._updates[id_]

    def select(self, runs: Iterable[tuple[str | None, int]]) -> None:
        """Sets, for this thread's next forward passes, which adapter each run of tokens gets."""
        spans, start = [], 0
        for adapter, length in runs:
            if adapter and (updates := self._updates.get(adapter)):  # A cancelled task's may go.
                spans.append((updates, slice(start, start + length)))
            start += length
        self._thread.spans = spans

    def _hook(self, layer: torch.nn.Module) -> Callable[..., None]:
        # This is a closure rather than a method, so that copies of the model share it.
        def add(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
            for updates, span in getattr(self._thread, "spans", ()):
                if update := updates.get(layer):
                    output[:, span] += inputs[0][:, span] @ update.down.T @ update.up.T

        return add


def _read(model: Any, source: str) -> Iterator[tuple[torch.nn.Module, _Update]]:
    config = json.loads(Path(str(cached_file(source, "adapter_config.json"))).read_bytes())
    for key in _UNSUPPORTED:
        if config.get(key):
            raise ValueError(f"it uses '{key}', and only plain LoRA is supported")
    rank = config["r"]
    scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
    weights = load_file(str(cached_file(source, "adapter_model.safetensors")))
    for key, down in weights.items():
        if key.endswith(_UP):
            continue
        path = key.removeprefix(_PREFIX).removesuffix(_DOWN)
        layer = model.get_submodule(path) if key.endswith(_DOWN) else None
        # The output layer and a mixture's experts see only some of a batch's tokens.
        is_plain = isinstance(layer, torch.nn.Linear) and "expert" not in path
        if layer is None or not is_plain or layer is model.get_output_embeddings():
            raise ValueError(f"it changes '{path}', and only a block's linear layers are supported")
        up = weights[key.removesuffix(_DOWN) + _UP]
        if (up.shape[0], down.shape[1]) != layer.weight.shape:
            raise ValueError(f"'{path}' has the wrong shape: it was trained for another model")
        if (down.shape, up.shape) != ((rank, down.shape[1]), (up.shape[0], rank)):
            raise ValueError(f"'{path}' does not have the rank that adapter_config.json gives")
        yield layer, _Update(down.to(model.dtype), (up * scale).to(model.dtype))

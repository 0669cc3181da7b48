"""Reads a LoRA adapter from TensorRT-LLM's `hf_lora_convert.py`, and encodes it for a model."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from llmserve.backends.base import CannotServe
from llmserve.triton.tensors import Signature, Tensors

# A config's rows hold a module, a layer and a rank. Newer converters add a flag for DoRA.
_COLUMNS_BEFORE_DORA = 3


class Adapter(NamedTuple):
    task_id: int
    inputs: Tensors
    """These are encoded once, because an adapter can be hundreds of megabytes."""

    @classmethod
    def read(cls, folder: str, signature: Signature) -> Self:
        """Returns the adapter in the type and shape that the model declares."""
        weights = np.load(Path(folder, "model.lora_weights.npy"))
        config = np.load(Path(folder, "model.lora_config.npy"))
        values = {"lora_weights": _as_floats(weights), "lora_config": _fitted(config, signature)}
        return cls(task_id_for(weights.tobytes() + config.tobytes()), signature.tensors(values))


def task_id_for(content: bytes) -> int:
    """Derives an id from the content, since the engine caches adapters by id for all clients."""
    return int.from_bytes(hashlib.sha256(content).digest()[:6])


def _as_floats(weights: NDArray[Any]) -> NDArray[Any]:
    """Widens bfloat16, which numpy lacks and the converter saves as opaque pairs of bytes."""
    if weights.dtype.kind != "V":
        return weights
    return (weights.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def _fitted(config: NDArray[Any], signature: Signature) -> NDArray[Any]:
    """Drops the column for DoRA if the model has no room for it, as in upstream's own config."""
    declared = signature.inputs.get("lora_config")
    if not declared or declared.dims[-1] != _COLUMNS_BEFORE_DORA:
        return config
    if config[..., _COLUMNS_BEFORE_DORA:].any():
        raise CannotServe("a DoRA adapter needs the input 'lora_config' to have the dims [-1, 4]")
    return config[..., :_COLUMNS_BEFORE_DORA]

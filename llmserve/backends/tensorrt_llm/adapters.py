"""Reads LoRA adapters as TensorRT-LLM's `hf_lora_convert.py` writes them."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray


class Adapter(NamedTuple):
    task_id: int
    weights: NDArray[Any]
    config: NDArray[Any]

    @classmethod
    def read(cls, folder: str) -> Self:
        weights, config = (
            np.load(Path(folder, f"model.lora_{part}.npy")) for part in ("weights", "config")
        )
        return cls(task_id_for(weights.tobytes() + config.tobytes()), weights, config)


def task_id_for(content: bytes) -> int:
    """Derives an id from the content, since the engine caches adapters by id for all clients."""
    return int.from_bytes(hashlib.sha256(content).digest()[:6])

"""The entries of tasks.json, and the names of their networks' classes."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Task:
    network: str
    head: Literal["classifier", "detr", "yolo"]
    """How to read the network's outputs. A `yolo` with a second output segments too."""
    size: int
    input: str = "pixel_values"
    outputs: tuple[str, ...] = ("logits",)
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    padding: int = 0
    """A grey level. Near the mean, DETR takes it for masked padding and stretches its boxes."""
    top_k: int = 5
    confidence: float = 0.25
    overlap: float = 0.7
    """Of two boxes of one class that overlap by more than this, the likelier is kept."""
    tolerance: float = 1.5
    """How far a polygon may stray from its mask, in the network's pixels."""


def read_tasks() -> dict[str, Task]:
    entries = json.loads(Path(__file__).with_name("tasks.json").read_bytes())
    return {name: Task(**fields) for name, fields in entries.items()}


@cache
def labels_of(network: Path) -> list[str]:
    file = network / "labels.txt"
    return file.read_text("utf-8-sig").splitlines() if file.exists() else []

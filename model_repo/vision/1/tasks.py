"""Reads the tasks in tasks.json, and their networks' class labels."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Task:
    network: str
    head: Literal["classifier", "detr", "yolo"]
    """Says how to read the network's outputs. A `yolo` with a second output also segments."""
    size: int
    input: str = "pixel_values"
    outputs: tuple[str, ...] = ("logits",)
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    padding: int = 0
    """This is the padding's grey level. Near the mean, it makes DETR stretch its boxes."""
    top_k: int = 5
    confidence: float = 0.25
    overlap: float = 0.7
    """If two boxes of one class have a higher IoU than this, only the likelier is kept."""
    tolerance: float = 1.5
    """A polygon may deviate from its mask by this many pixels of the network's input."""


def read_tasks() -> dict[str, Task]:
    entries = json.loads(Path(__file__).with_name("tasks.json").read_bytes())
    return {name: Task(**fields) for name, fields in entries.items()}


@cache
def labels_of(network: Path) -> list[str]:
    file = network / "labels.txt"
    return file.read_text("utf-8-sig").splitlines() if file.exists() else []

"""Defines what `llmserve headless` tells the process that it starts on the engine's Python."""

from typing import Any, NamedTuple


class Node(NamedTuple):
    model: str
    folder: str
    """This version's folder holds the same `model.json` as the leader's."""
    overrides: dict[str, Any]
    """These engine arguments, such as `node_rank`, replace those of `model.json`."""
    log_level: str

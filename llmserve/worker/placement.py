"""Decides which GPUs each of a model's instances runs on, using only the standard library."""

import os
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

PARALLEL_SIZES = tuple(
    f"{kind}_parallel_size" for kind in ("tensor", "pipeline", "data", "prefill_context")
)
"""The product of these arguments is the number of GPUs that one engine takes."""
MULTI_NODE_KEYS = ("nnodes", "distributed_executor_backend", "data_parallel_address")


class Instance(NamedTuple):
    position: int = 0
    """This counts a model's instances from 0, across its instance groups."""
    gpu: int | None = None
    """Triton assigns each instance of a `KIND_GPU` group one of the visible GPUs."""

    @classmethod
    def from_triton(cls, args: Mapping[str, str], config: Mapping[str, Any]) -> "Instance":
        """Reads the `args` that Triton passes to a model's `initialize`."""
        if args["model_instance_kind"] == "GPU":
            return cls(gpu=int(args["model_instance_device_id"]))
        group_name, _, number = args["model_instance_name"].rpartition("_")
        earlier = takewhile(lambda group: group["name"] != group_name, config["instance_group"])
        return cls(sum(group["count"] for group in earlier) + int(number))

    def gpus(self, needed: int, visible: int) -> range:
        """Divides the GPUs into sets of `needed`, which instances share once all are taken."""
        if self.gpu is None:
            first = self.position % max(1, visible // needed) * needed
        else:  # A GPU that is left over after the last whole set joins those just before it.
            last_start = max(visible, self.gpu + 1, needed) - needed
            first = min(self.gpu // needed * needed, last_start)
        return range(first, first + needed)


def instance_count(config: Mapping[str, Any]) -> int:
    """Counts the instances in a model's config, as Triton has completed it."""
    return sum(group["count"] * max(1, len(group["gpus"])) for group in config["instance_group"])


def is_multi_node(arguments: Mapping[str, Any]) -> bool:
    return any(arguments.get(key) not in (None, "mp", "uni", 1) for key in MULTI_NODE_KEYS)


def is_placed(arguments: Mapping[str, Any]) -> bool:
    """Returns whether llmserve picks the engine's GPUs, which `model.json` may leave to vLLM."""
    uses_ray = arguments.get("data_parallel_backend") == "ray"
    return not (is_multi_node(arguments) or uses_ray or arguments.get("device_ids"))


def visible_gpus() -> list[str]:
    """Returns the NVIDIA GPUs that this process may use, as `CUDA_VISIBLE_DEVICES` names them."""
    devices = len(list(Path("/dev").glob("nvidia[0-9]*")))
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [str(number) for number in range(devices)]
    named = [name for name in map(str.strip, listed.split(",")) if name not in ("", "-1")]
    if not devices or listed.startswith("MIG-"):  # /dev shows neither WSL's GPUs nor MIG's slices.
        return named
    return named[:devices]

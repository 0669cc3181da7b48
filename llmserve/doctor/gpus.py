"""Checks that a repository's models fit on the GPUs. It does no I/O."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from llmserve.doctor.findings import Finding
from llmserve.errors import RepositoryError
from llmserve.worker.placement import PARALLEL_SIZES

_DEFAULT_FRACTION = 0.9


class Reservation(NamedTuple):
    """Records the fraction of GPU memory that one engine takes on each of its devices."""

    model: str
    devices: Sequence[int]
    memory_fraction: float
    is_of_free_memory: bool = False
    """TensorRT-LLM's fraction is of the free memory. vLLM's is of the total, and must be free."""


def gpus_needed(arguments: Mapping[str, Any]) -> int:
    sizes = (*PARALLEL_SIZES, "context_parallel_size")  # The last is TensorRT-LLM's.
    return math.prod(int(_number(arguments, key, 1, 1024)) for key in sizes)


def kv_cache_fraction(arguments: Mapping[str, Any]) -> float:
    """Returns the fraction of free memory that TensorRT-LLM's LLM API gives its KV cache."""
    cache = arguments.get("kv_cache_config")
    return memory_fraction(cache if isinstance(cache, dict) else {}, "free_gpu_memory_fraction")


def memory_fraction(arguments: Mapping[str, Any], key: str) -> float:
    return _number(arguments, key, _DEFAULT_FRACTION, 1)


def _number(arguments: Mapping[str, Any], key: str, default: float, maximum: float) -> float:
    given = arguments.get(key)
    with contextlib.suppress(TypeError, ValueError):
        if 0 < (number := float(default if given is None else given)) <= maximum:
            return number
    raise RepositoryError(f"'{key}' is {given!r}: expected a number above 0, up to {maximum}")


def check_gpu_count(needed: int, visible: int) -> Iterator[Finding]:
    if needed > max(1, visible):
        yield Finding(
            f"its parallelism needs {needed} GPUs, and {visible} can be seen:"
            " lower the tensor or pipeline parallel size, or make more visible"
        )


def check_gpu_memory(reservations: Iterable[Reservation]) -> Iterator[Finding]:
    by_device: dict[int, list[Reservation]] = defaultdict(list)
    for reservation in reservations:
        for device in reservation.devices:
            by_device[device].append(reservation)
    for device, sharing in sorted(by_device.items()):
        total = round(sum(user.memory_fraction for user in sharing), 6)
        if total > 1:
            shares = " + ".join(f"{user.model} ({user.memory_fraction:g})" for user in sharing)
            yield Finding(
                f"The memory fractions on GPU {device} add up to {total:g}: {shares}. Lower"
                " gpu_memory_utilization or the KV cache fraction, or give each a GPU of its own",
                is_error=not all(user.is_of_free_memory for user in sharing),
            )

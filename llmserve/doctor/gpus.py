"""Whether a repository's models fit the GPUs. No I/O."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from llmserve.doctor.findings import Finding
from llmserve.repository.errors import RepositoryError

_USUAL_FRACTION = 0.9


class Claim(NamedTuple):
    """What one engine takes."""

    model: str
    devices: Sequence[int]
    fraction: float
    is_of_free_memory: bool = False
    """TensorRT-LLM takes a share of what is left. vLLM takes one of the whole, or fails."""


def gpus_needed(arguments: Mapping[str, Any]) -> int:
    kinds = ("tensor", "pipeline", "data")
    return math.prod(int(_number(arguments, f"{kind}_parallel_size", 1, 1024)) for kind in kinds)


def fraction(arguments: Mapping[str, Any], key: str) -> float:
    return _number(arguments, key, _USUAL_FRACTION, 1)


def _number(arguments: Mapping[str, Any], key: str, default: float, highest: float) -> float:
    given = arguments.get(key)
    with contextlib.suppress(TypeError, ValueError):
        if 0 < (number := float(default if given is None else given)) <= highest:
            return number
    raise RepositoryError(f"'{key}' is {given!r}: expected a number above 0, up to {highest}")


def too_few_gpus(needed: int, visible: int) -> Iterator[Finding]:
    if needed > max(1, visible):
        yield Finding(
            f"its parallelism needs {needed} GPUs, and {visible} can be seen:"
            " lower the tensor or pipeline parallel size, or make more visible"
        )


def overbooked(claims: Iterable[Claim]) -> Iterator[Finding]:
    by_device: dict[int, list[Claim]] = defaultdict(list)
    for claim in claims:
        for device in claim.devices:
            by_device[device].append(claim)
    for device, sharing in sorted(by_device.items()):
        total = round(sum(claim.fraction for claim in sharing), 6)
        if total > 1:
            shares = " + ".join(f"{claim.model} ({claim.fraction:g})" for claim in sharing)
            yield Finding(
                f"The memory fractions on GPU {device} add up to {total:g}: {shares}. Lower"
                " gpu_memory_utilization or the KV cache fraction, or give each a GPU of its own",
                is_fault=not all(claim.is_of_free_memory for claim in sharing),
            )

"""Whether a repository's models fit the GPUs. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from llmserve.doctor.findings import Finding


class Claim(NamedTuple):
    """What one engine takes."""

    model: str
    devices: Sequence[int]
    fraction: float
    is_of_free_memory: bool = False
    """TensorRT-LLM takes a share of what is left. vLLM takes one of the whole, or fails."""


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

"""Loading and unloading models, and waiting until that has happened."""

import asyncio
import re
from collections.abc import Iterable

from llmserve.triton.base import ModelState, Triton
from llmserve.triton.errors import TritonError

_UNLOAD_SECONDS = 120
# What Triton wraps around a backend's own words.
_TRITON_WRAPPING = re.compile(
    r"^.*?TritonModelException: | At: /.*$|^load failed for .*? is at \w+ state: "
)


async def load_all(triton: Triton, names: Iterable[str]) -> dict[str, str]:
    """One broken model doesn't stop the others. Returns why each such one failed."""
    faults = {}
    # One at a time: engines size their caches by the GPU memory that is free when they start.
    for name in names:
        try:
            # An ensemble loads its steps, and a second load would start their engines again.
            if name not in await _names_in(triton, "READY"):
                await triton.load(name)
        except TritonError as error:
            faults[name] = _plain(str(error))
    return faults


async def unload(triton: Triton, name: str) -> None:
    """Requests that are running finish first."""
    await triton.unload(name)
    try:
        async with asyncio.timeout(_UNLOAD_SECONDS):
            while name in await _names_in(triton, "READY", "UNLOADING"):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
    except TimeoutError as error:
        raise TritonError(f"it is still unloading after {_UNLOAD_SECONDS} seconds") from error


def failures_in(index: Iterable[ModelState]) -> dict[str, str]:
    return {
        row.name: _plain(row.reason)
        for row in index
        if row.state == "UNAVAILABLE" and row.reason not in ("", "unloaded")
    }


def _plain(reason: str) -> str:
    return _TRITON_WRAPPING.sub("", " ".join(reason.split()))


async def _names_in(triton: Triton, *states: str) -> set[str]:
    return {row.name for row in await triton.index() if row.state in states}

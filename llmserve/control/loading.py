"""Loading and unloading models, and waiting until that has happened."""

import asyncio
import re
from collections.abc import Collection
from pathlib import Path

from llmserve.repository.errors import RepositoryError
from llmserve.repository.reader import StoredModel
from llmserve.repository.rollout import LoadPlan
from llmserve.triton.base import ModelState, ModelVersion, Triton
from llmserve.triton.errors import TritonError
from llmserve.triton.tensors import parameters_of
from llmserve.worker.wire import RESTARTS_PARAMETER

_UNLOAD_SECONDS = 600
# What Triton wraps around a backend's own words.
_TRITON_WRAPPING = re.compile(
    r"^.*?TritonModelException: | At: /.*$|^load failed for .*? is at \w+ state: "
)


async def load_all(triton: Triton, plan: LoadPlan, repository: Path | None) -> dict[str, str]:
    """One broken model doesn't stop the others. Returns why each such one failed."""
    faults = {}
    # One at a time: engines size their caches by the GPU memory that is free when they start.
    for name, versions in plan.items():
        try:
            loaded = await loaded_versions(triton, name)
            if versions and repository:
                await set_versions(triton, repository / name, {*loaded, *versions})
            elif not loaded:  # An ensemble loads its steps, and a second load would restart them.
                await triton.load(name)
        except (TritonError, RepositoryError) as error:
            faults[name] = plain(str(error))
    return faults


async def set_versions(
    triton: Triton, folder: Path, versions: Collection[int], *, restart: bool = False
) -> None:
    """Loads and unloads until just these are left. Unless told to `restart`, the rest run on."""
    if not versions:
        await unload(triton, folder.name)
        return
    config = (await asyncio.to_thread(StoredModel.read, folder)).only(versions).config
    restarts = int(restart)
    if loaded := await loaded_versions(triton, folder.name):
        running = await triton.config(ModelVersion(folder.name, str(min(loaded))))
        restarts += int(parameters_of(running).get(RESTARTS_PARAMETER, 0))
    if restarts:
        config.parameters[RESTARTS_PARAMETER].string_value = str(restarts)
    await triton.load(folder.name, config)
    await _unloaded(triton, folder.name, but=versions)


async def unload(triton: Triton, name: str) -> None:
    """Requests that are running finish first."""
    await triton.unload(name)
    await _unloaded(triton, name)


async def loaded_versions(triton: Triton, name: str, *states: str) -> set[int]:
    rows = await triton.index()
    return {int(r.version) for r in rows if r.name == name and r.state in ("READY", *states)}


async def _unloaded(triton: Triton, name: str, but: Collection[int] = ()) -> None:
    try:
        async with asyncio.timeout(_UNLOAD_SECONDS):
            while await loaded_versions(triton, name, "UNLOADING") - set(but):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
    except TimeoutError as error:
        raise TritonError(f"it is still unloading after {_UNLOAD_SECONDS} seconds") from error


def failures_in(index: Collection[ModelState]) -> dict[str, str]:
    """Of the models that have no version loaded, and were not unloaded on purpose."""
    fine = {row.name for row in index if row.state == "READY" or row.reason == "unloaded"}
    return {
        row.name: plain(row.reason)
        for row in index
        if row.state == "UNAVAILABLE" and row.reason and row.name not in fine
    }


def plain(reason: str) -> str:
    return _TRITON_WRAPPING.sub("", " ".join(reason.split()))

"""Asks a Triton to load and unload models, and waits until it has."""

import asyncio
from collections.abc import Collection
from pathlib import Path

from llmserve.errors import RepositoryError
from llmserve.repository.reader import StoredModel
from llmserve.repository.rollout import LoadPlan
from llmserve.triton.base import ModelVersion, Triton, unwrap_reason
from llmserve.triton.errors import TritonError
from llmserve.triton.tensors import parameters_of
from llmserve.worker.wire import RESTARTS_PARAMETER

_UNLOAD_SECONDS = 600


async def load_all(triton: Triton, plan: LoadPlan, repository: Path | None) -> dict[str, str]:
    """Loads every model that it can, and returns the reason for each that it cannot."""
    errors = {}
    # They load one at a time, because an engine sizes its cache by the GPU memory that is free.
    for name, versions in plan.items():
        try:
            loaded = await loaded_versions(triton, name)
            if versions and repository:
                await set_versions(triton, repository / name, {*loaded, *versions})
            elif not loaded:  # An ensemble loads its steps, and a second load would restart them.
                await triton.load(name)
        except (TritonError, RepositoryError) as error:
            errors[name] = unwrap_reason(str(error))
    return errors


async def set_versions(
    triton: Triton, folder: Path, versions: Collection[int], *, restart: bool = False
) -> None:
    """Leaves exactly these versions loaded. Those that stay keep running, unless `restart`."""
    if not versions:
        await unload(triton, folder.name)
        return
    config = (await asyncio.to_thread(StoredModel.read, folder)).with_versions(versions).config
    restarts = int(restart)
    if loaded := await loaded_versions(triton, folder.name):
        running = await triton.config(ModelVersion(folder.name, str(min(loaded))))
        restarts += int(parameters_of(running).get(RESTARTS_PARAMETER, 0))
    if restarts:
        config.parameters[RESTARTS_PARAMETER].string_value = str(restarts)
    await triton.load(folder.name, config)
    await _wait_for_unload(triton, folder.name, keep=versions)


async def unload(triton: Triton, name: str) -> None:
    """Unloads a model once its running requests have finished."""
    await triton.unload(name)
    await _wait_for_unload(triton, name)


async def loaded_versions(triton: Triton, name: str, *states: str) -> set[int]:
    rows = await triton.index()
    return {int(r.version) for r in rows if r.name == name and r.state in ("READY", *states)}


async def _wait_for_unload(triton: Triton, name: str, keep: Collection[int] = ()) -> None:
    try:
        async with asyncio.timeout(_UNLOAD_SECONDS):
            while await loaded_versions(triton, name, "UNLOADING") - set(keep):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
    except TimeoutError as error:
        raise TritonError(f"it is still unloading after {_UNLOAD_SECONDS} seconds") from error

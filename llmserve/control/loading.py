"""Asks a Triton to load and unload models, and waits until it has."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection
from pathlib import Path

from llmserve.repository.reader import StoredModel
from llmserve.triton.base import ModelVersion, Triton
from llmserve.triton.errors import TritonError
from llmserve.triton.tensors import parameters_of
from llmserve.worker.wire import RESTARTS_PARAMETER

_UNLOAD_SECONDS = 600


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
    async with _unload_deadline():  # Triton holds the call while it loads the same model.
        await triton.unload(name)
    await _wait_for_unload(triton, name)


async def loaded_versions(triton: Triton, name: str, *states: str) -> set[int]:
    rows = await triton.index()
    return {int(r.version) for r in rows if r.name == name and r.state in ("READY", *states)}


async def loading_versions(triton: Triton, names: Collection[str]) -> set[ModelVersion]:
    rows = (row for row in await triton.index() if row.state == "LOADING")
    return {ModelVersion(row.name, row.version) for row in rows if row.name in names}


async def _wait_for_unload(triton: Triton, name: str, keep: Collection[int] = ()) -> None:
    async with _unload_deadline():
        while await loaded_versions(triton, name, "UNLOADING") - set(keep):  # noqa: ASYNC110
            await asyncio.sleep(0.05)


@contextlib.asynccontextmanager
async def _unload_deadline() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_UNLOAD_SECONDS):
            yield
    except TimeoutError as error:
        raise TritonError(f"it is still unloading after {_UNLOAD_SECONDS} seconds") from error

"""Loading and unloading at a client's request."""

import asyncio
import logging
from collections.abc import Callable

from llmserve.generation.errors import InvalidRequest, ModelNotFound, Unavailable
from llmserve.repository.layout import family_of, folder_name, newest_of_each_family
from llmserve.serving.catalog import Catalog
from llmserve.serving.discovery import Discovery
from llmserve.serving.loading import load_all, unload
from llmserve.triton.base import ModelState, Triton
from llmserve.triton.errors import TritonError

log = logging.getLogger("llmserve")


class ModelControl:
    def __init__(
        self,
        triton: Triton,
        catalog: Catalog,
        discovery: Discovery,
        fault_in: Callable[[str], str | None],
    ) -> None:
        self._triton = triton
        self._catalog = catalog
        self._discovery = discovery
        self._fault_in = fault_in
        self._lock = asyncio.Lock()

    async def load(self, name: str) -> None:
        async with self._lock:
            rows = await self._rows(name)
            (newest,) = newest_of_each_family(row.name for row in rows)
            if any(row.name == newest and row.state == "READY" for row in rows):
                raise InvalidRequest(f"The model {name!r} is already loaded.", param="model")
            fault = await asyncio.to_thread(self._fault_in, newest)
            fault = fault or (await load_all(self._triton, [newest])).get(newest)
            self._discovery.unloadable.pop(newest, None)
            if fault:
                self._discovery.unloadable[newest] = fault
            await self._discovery.refresh()
            if fault:
                message = f"The model {name!r} failed to load; the server's log says why."
                raise Unavailable(message, param="model")

    async def unload(self, name: str) -> None:
        if (model := self._catalog.listed.get(name)) and model.adapter:
            message = f"{name!r} is an adapter, which unloads with its model."
            raise InvalidRequest(message, param="model")
        async with self._lock:
            loaded = {row.name for row in await self._rows(name) if row.state == "READY"}
            if not loaded:
                raise InvalidRequest(f"The model {name!r} is not loaded.", param="model")
            try:
                for each in loaded:
                    await unload(self._triton, each)
            except TritonError as error:
                log.error("Unloading %s failed: %s", name, error)
                raise Unavailable(f"The model {name!r} could not be unloaded.") from error
            finally:
                await self._discovery.refresh()

    async def _rows(self, name: str) -> list[ModelState]:
        """Only names that Triton lists ever reach it, so none can be a path."""
        try:
            index = await self._triton.index()
        except TritonError as error:
            raise Unavailable("Triton cannot be reached.") from error
        for family in (self._catalog.key_of(name), name, folder_name(name)):
            if rows := [row for row in index if family in (row.name, family_of(row.name))]:
                return rows
        raise ModelNotFound(f"The repository has no model {name[:200]!r}.", param="model")

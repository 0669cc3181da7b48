"""Gives each load a deadline and a way to be called off, and keeps it from holding up others."""

import asyncio
import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from llmserve.control.flags import Flags
from llmserve.control.loading import loaded_versions, loading_versions, set_versions
from llmserve.errors import RepositoryError
from llmserve.logs import log
from llmserve.repository.layout import family_of
from llmserve.repository.reader import StoredModel
from llmserve.repository.rollout import LoadPlan
from llmserve.triton.base import ModelVersion, Triton, unwrap_reason
from llmserve.triton.errors import TritonError
from llmserve.triton.launch import LOAD_SECONDS

STOP_SECONDS = 10
"""A load that can be stopped has ended this long after it was asked to."""
_POLL_SECONDS = 0.25
# An engine sizes its cache by the GPU memory that is free, so a GPU's loads should not overlap.
_HEAD_START_SECONDS, _GPU_HEAD_START_SECONDS = 5, 600

Check = Callable[[LoadPlan], dict[str, str]]
"""This returns the reason for each model in a plan that would fail to load."""


class LoadStopped(TritonError):
    """A load was called off or ran out of time. Clients may see the message."""


@dataclass(frozen=True)
class Loads:
    repository: Path | None = None
    flags: Flags = field(default_factory=Flags)
    seconds: float = LOAD_SECONDS
    may_use_gpus: bool = False

    async def load_all(self, triton: Triton, plan: LoadPlan) -> dict[str, str]:
        """Loads every model that it can, and returns the reason for each that it cannot.

        Each load starts when the one before it has ended, or has had its head start.
        """
        errors = {}

        async def attempt(name: str) -> None:
            try:
                await self.load(triton, name, plan[name])
            except (TritonError, RepositoryError) as error:
                errors[name] = unwrap_reason(str(error))

        head_start = _GPU_HEAD_START_SECONDS if self.may_use_gpus else _HEAD_START_SECONDS
        async with asyncio.TaskGroup() as attempts:
            for name in plan:
                await asyncio.wait([attempts.create_task(attempt(name))], timeout=head_start)
        return dict(sorted(errors.items()))

    async def load(
        self,
        triton: Triton,
        name: str,
        versions: list[int] | None,
        check: Check = lambda _: {},
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        """Adds these versions, or those of the model's policy, to the ones that are loaded.

        Raises `LoadStopped`, or else the `TritonError` or `RepositoryError` that failed the load.
        """
        work = asyncio.create_task(self._load(triton, name, versions, check))
        loop, reason = asyncio.get_running_loop(), None
        deadline = loop.time() + self.seconds
        try:
            while not reason:
                await asyncio.wait([work], timeout=_POLL_SECONDS)
                failure = work.exception() if work.done() else None
                if work.done() and not failure:
                    return
                # The watchdog may have seen the same reason first, and so made the load fail.
                is_unloaded = await self.flags.is_raised("unload", family_of(name), *versions or ())
                if is_unloaded or not is_wanted():
                    reason = "its load was called off"
                elif loop.time() > deadline:
                    reason = f"its load took longer than --load-timeout, {self.seconds:g} s"
                elif failure:
                    raise failure
        finally:
            work.cancel()
        log.warning("%s: %s", name, reason)
        await self._stop(triton, name, versions)
        raise LoadStopped(reason)

    async def _load(
        self, triton: Triton, name: str, versions: list[int] | None, check: Check
    ) -> None:
        if errors := await asyncio.to_thread(check, {name: versions}):
            raise RepositoryError(next(iter(errors.values())))
        # An ensemble loads its steps, and a second load would restart them.
        while await loading_versions(triton, [name]):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        loaded = await loaded_versions(triton, name)
        if self.repository and (versions or not loaded):
            folder = self.repository / name
            for batch in await asyncio.to_thread(self._batches, folder, versions):
                loaded.update(batch)
                await set_versions(triton, folder, loaded)
        if not loaded:
            await triton.load(name)

    def _batches(self, folder: Path, versions: list[int] | None) -> list[list[int]]:
        """Splits up an engine's versions, which Triton would load on the GPU all at once."""
        with contextlib.suppress(RepositoryError):  # Triton may still be able to read it.
            model = StoredModel.read(folder) if self.may_use_gpus else None
            if model and (model.has_model_json or model.is_trtllm_engine):
                each = [[version] for version in versions or model.served_versions]
                if len(each) > 1:
                    return each
        return [versions] if versions else []

    async def _stop(self, triton: Triton, name: str, versions: Collection[int] | None) -> None:
        """Asks for the load to be ended, since Triton goes on with one whose caller has left."""
        steps = await asyncio.to_thread(self._steps_of, name, set())

        async def running() -> set[ModelVersion]:
            own = await loading_versions(triton, [name])
            own = {model for model in own if not versions or int(model.version) in versions}
            return own | await loading_versions(triton, steps)

        with contextlib.suppress(TritonError, TimeoutError):
            async with contextlib.AsyncExitStack() as flags, asyncio.timeout(STOP_SECONDS):
                for model in await running():
                    flag = self.flags.raised("stop", family_of(model.name), int(model.version))
                    await flags.enter_async_context(flag)
                while await running():  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)

    def _steps_of(self, name: str, found: set[str]) -> set[str]:
        """Adds the steps of an ensemble to `found`, at any depth, and returns that."""
        with contextlib.suppress(RepositoryError):
            config = self.repository and StoredModel.read(self.repository / name).config
            for step in config.ensemble_scheduling.step if config else ():
                if step.model_name not in found:
                    found.add(step.model_name)
                    self._steps_of(step.model_name, found)
        return found

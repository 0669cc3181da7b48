"""Kills the stubs that have frozen, or whose load has to end. Triton cannot do either."""

import asyncio
import contextlib
import time
from collections.abc import Collection, Mapping
from pathlib import Path

from llmserve.control.flags import Flags
from llmserve.logs import log
from llmserve.repository.layout import family_of
from llmserve.triton.base import ModelVersion
from llmserve.triton.launch import Launch
from llmserve.triton.stubs import end_stub, find_stubs, is_stopped
from llmserve.worker.link import PULSE_SUFFIX

_FROZEN_SECONDS = 10


class Watchdog:
    def __init__(self, launch: Launch, flags: Flags) -> None:
        self._launch = launch
        self._flags = flags
        self._pulses: dict[int, int | None] = {}
        self._silent_checks: dict[int, int] = {}
        self._loading_since: dict[ModelVersion, float] = {}

    def kill_frozen(self, stubs: Mapping[int, ModelVersion]) -> None:
        """Call this once a second. It counts calls, so that a paused machine freezes no stub."""
        for pid in self._pulses.keys() - stubs.keys():
            del self._pulses[pid], self._silent_checks[pid]
            self._pulse_file(pid).unlink(missing_ok=True)  # Another stub may get the same id.
        for pid, model in stubs.items():
            pulse = self._pulse(pid)
            # Only llmserve's backend has a pulse. Another's stub may be busy for any time.
            is_silent = is_stopped(pid) or (pulse is not None and pulse == self._pulses.get(pid))
            self._pulses[pid] = pulse
            self._silent_checks[pid] = self._silent_checks.get(pid, 0) + 1 if is_silent else 0
            if self._silent_checks[pid] > min(_FROZEN_SECONDS, self._launch.stall_seconds):
                log.error("%s: its stub has frozen", model.name)
                self._silent_checks[pid] = 0
                end_stub(pid)

    async def end_loads(
        self, loading: Collection[ModelVersion], in_the_way: Collection[ModelVersion]
    ) -> None:
        """Ends the loads that are overdue, called off, or in the way of a model's recovery."""
        now = time.monotonic()
        self._loading_since = {model: self._loading_since.get(model, now) for model in loading}
        for model, since in self._loading_since.items():
            subject = family_of(model.name), int(model.version)
            if now - since > self._launch.load_seconds:
                await self._end_load(model, "it has taken longer than --load-timeout")
            elif model in in_the_way:
                await self._end_load(model, "another version has to be reloaded")
            elif await self._flags.is_raised("unload", *subject):
                await self._end_load(model, "the model is being unloaded")
            elif await self._flags.is_raised("stop", *subject):
                await self._end_load(model, "nothing waits for it any more")

    async def _end_load(self, model: ModelVersion, reason: str) -> None:
        stubs = await asyncio.to_thread(find_stubs, self._launch.shm_prefix)
        ended = [await asyncio.to_thread(end_stub, pid) for pid in stubs if stubs[pid] == model]
        if any(ended):
            log.warning("%s, version %s: ending its load, because %s", *model, reason)

    def _pulse(self, pid: int) -> int | None:
        with contextlib.suppress(OSError):
            return self._pulse_file(pid).stat().st_mtime_ns
        return None

    def _pulse_file(self, pid: int) -> Path:
        return self._launch.engines_dir / f"{pid}{PULSE_SUFFIX}"

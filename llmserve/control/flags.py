"""Lets the processes that manage the same models signal each other, with short-lived files."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

# A flag's holder renews it, so the flag of one that has died lapses after this long.
_LEASE_SECONDS = 15
_RENEW_SECONDS = 1

Meaning = Literal["busy", "unload", "stop"]
"""`busy` says that a frontend is loading, unloading or promoting a model. `unload` says that an
operator no longer wants it. `stop` asks whoever started its Triton to end its load."""


@dataclass(frozen=True)
class Flags:
    """Keeps each flag in all of `folders`, and finds it in any of them."""

    folders: Sequence[Path] = ()

    @contextlib.asynccontextmanager
    async def raised(
        self, meaning: Meaning, family: str, version: int | None = None
    ) -> AsyncIterator[None]:
        """Raises a flag for one version, or for all. A read-only folder goes without it."""
        files, lowered = self._files(meaning, family, version), asyncio.Event()

        async def renew() -> None:
            try:
                while not lowered.is_set():
                    await asyncio.to_thread(_touch, files)
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(lowered.wait(), _RENEW_SECONDS)
            finally:
                await asyncio.to_thread(_remove, files)

        renewal = asyncio.create_task(renew())
        try:
            yield
        finally:
            lowered.set()  # Cancelling could leave a thread to touch a file after its removal.
            await asyncio.shield(renewal)

    async def is_raised(self, meaning: Meaning, family: str, *versions: int) -> bool:
        """Says whether the flag is raised for the whole family, or for any of these versions."""
        files = [file for v in (None, *versions) for file in self._files(meaning, family, v)]
        return await asyncio.to_thread(any, map(_is_fresh, files))

    def _files(self, meaning: Meaning, family: str, version: int | None) -> list[Path]:
        subject = family if version is None else f"{family}@{version}"
        return [folder / f".{subject}.{meaning}" for folder in self.folders]


def _touch(files: Sequence[Path]) -> None:
    for file in files:
        with contextlib.suppress(OSError):
            file.touch()


def _remove(files: Sequence[Path]) -> None:
    for file in files:
        with contextlib.suppress(OSError):
            file.unlink()


def _is_fresh(file: Path) -> bool:
    with contextlib.suppress(OSError):
        return abs(time.time() - file.stat().st_mtime) < _LEASE_SECONDS
    return False

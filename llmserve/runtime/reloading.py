"""Reads the key files and the TLS certificate again when they change, and on SIGHUP.

The files are read by their paths, so a symbolic link that is swapped counts as a change.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from llmserve.errors import UsageError
from llmserve.logs import log

_POLL_SECONDS = 0.5


class _File(NamedTuple):
    inode: int
    content: bytes


class WatchedFiles:
    """Follows files that are loaded together. Make it before they are first loaded."""

    def __init__(self, what: str, paths: Iterable[Path | None]) -> None:
        self._what = what
        self._paths = [path for path in paths if path]
        self._loaded = self._tried = self._seen = self._read()
        self._is_asked = asyncio.Event()

    def ask(self) -> None:
        """Has the files loaded at once, as they are."""
        self._is_asked.set()

    async def run(self, load: Callable[[dict[Path, bytes]], None]) -> None:
        while self._paths:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_asked.wait(), _POLL_SECONDS)
            is_asked = self._is_asked.is_set()
            self._is_asked.clear()
            await self.poll(load, is_asked=is_asked)

    async def poll(
        self, load: Callable[[dict[Path, bytes]], None], *, is_asked: bool = False
    ) -> None:
        """Calls `load` once a change has settled. To refuse the files, it raises `UsageError`."""
        before, self._seen = self._seen, await asyncio.to_thread(self._read)
        if not is_asked and (self._seen != before or self._seen == self._tried):
            return
        earlier, self._tried = self._tried, self._seen
        try:
            load(
                {
                    path: self._content(path, earlier[path], is_asked=is_asked)
                    for path in self._paths
                }
            )
        except UsageError as error:
            log.error("Cannot reload %s, so nothing has changed: %s", self._what, error)
        else:
            self._loaded = self._seen
            log.info("Reloaded %s", self._what)

    def _content(self, path: Path, old: _File | str, *, is_asked: bool) -> bytes:
        new = self._seen[path]
        if isinstance(new, str):
            raise UsageError(f"cannot read {path}: {new}")
        # A line that is cut short could be a key that is easy to guess, or one without its limits.
        is_in_place = (
            isinstance(old, _File) and old.inode == new.inode and new != self._loaded[path]
        )
        if is_in_place and new.content and not _ends_a_line(new) and not is_asked:
            raise UsageError(f"{path} seems half written: end its last line, or send SIGHUP")
        return new.content

    def _read(self) -> dict[Path, _File | str]:
        """Returns each file, or the reason why it cannot be read."""
        files: dict[Path, _File | str] = {}
        for path in self._paths:
            try:
                files[path] = _File(path.stat().st_ino, path.read_bytes())
            except OSError as error:
                files[path] = str(error.strerror)
        return files


def _ends_a_line(file: _File) -> bool:
    return file.content.rstrip(b"\0").endswith(b"\n")  # UTF-16 pads the newline.

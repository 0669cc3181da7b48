"""Appends results to the output file, which is also the only record of a run's progress."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Container, Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from llmserve.batch.lines import ID_PREFIX, Result
from llmserve.errors import UsageError

_LINE_START = f'{{"id":"{ID_PREFIX}'.encode()
_ADVICE = "choose another --output, or delete that file to start again"


class Output:
    """Holds a lock on the file until it is closed. The lock ends with the process, too."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise UsageError(f"--output must be a regular file, and {path} is not")
        self.done: set[str] = set()
        """This holds the id of each result in the file."""
        self.failed = 0
        self._path = path.resolve()
        self._file = _open_locked(self._path)

    def resume(self, wanted: Container[str], *, retry_failed: bool) -> None:
        """Reads earlier runs' results, and removes a torn last line and outdated failures.

        It raises before it changes anything, if the file does not belong to the `wanted` ids.
        """
        has_removals, last = False, b"\n"
        for line, result in self._read():
            last = line
            if result.has_failed and (retry_failed or result.id not in wanted):
                has_removals = True
            elif result.id in self.done:
                raise UsageError(
                    f"{self._path} has two results for {result.custom_id!r}: {_ADVICE}"
                )
            elif result.id not in wanted:
                raise UsageError(
                    f"the request {result.custom_id!r} has changed or gone since its result was"
                    f" written to {self._path}: delete that result's line, {_ADVICE}"
                )
            else:
                self._count(result)
        self._file.truncate()
        if has_removals or not last.endswith(b"\n"):
            self._rewrite()

    def write(self, result: Result) -> None:
        self._file.write(msgspec.json.encode(result) + b"\n")
        self._file.flush()
        self._count(result)

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def _count(self, result: Result) -> None:
        self.done.add(result.id)
        self.failed += result.has_failed

    def _read(self) -> Iterator[tuple[bytes, Result]]:
        """Yields each whole result, and leaves the file's position after the last whole line."""
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)]):
                self._file.seek(-len(line), os.SEEK_CUR)
                return  # A kill tore this line, so its request runs again.
            if line.isspace():
                continue
            try:
                yield line, msgspec.json.decode(line, type=Result)
            except ValueError as error:
                message = f"line {number} of {self._path} is not a batch result: {_ADVICE}"
                raise UsageError(message) from error

    def _rewrite(self) -> None:
        """Keeps only the results in `done`. A kill leaves either the old file or the new one."""
        path = self._path.with_name(f".{self._path.name}.draft")
        with contextlib.ExitStack() as closing:
            draft = closing.enter_context(_open_locked(path))
            shutil.copymode(self._path, path)
            draft.truncate(0)
            kept = (line for line, result in self._read() if result.id in self.done)
            draft.writelines(line.rstrip() + b"\n" for line in kept)
            draft.flush()
            os.fsync(draft.fileno())
            path.replace(self._path)
            closing.pop_all()
        self._file.close()
        self._file = draft


def _open_locked(path: Path) -> BinaryIO:
    file = path.open("a+b")
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Another run may have put its draft in this file's place before the lock was taken.
        if os.path.samestat(os.fstat(file.fileno()), path.stat()):
            return file
    file.close()
    raise UsageError(f"another run is writing to {path}: wait for it, or choose another --output")

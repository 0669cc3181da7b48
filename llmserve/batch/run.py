"""Reads a batch file twice: to compare it with the output so far, and to send what is left."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from llmserve.batch.lines import Request, Result, parse
from llmserve.batch.output import Output
from llmserve.batch.sender import Sender, Stopped
from llmserve.errors import UsageError


class Batch:
    def __init__(self, source: TextIO, output: Output, total: int) -> None:
        self._source, self.output, self.total = source, output, total

    async def run(self, sender: Sender, concurrency: int, on_result: Callable[[], None]) -> None:
        """Writes a result for each line that has none, or raises `Stopped`."""
        self._source.seek(0)
        pending = (line for line in parse(self._source) if line.id not in self.output.done)

        async def work() -> None:
            for line in pending:
                self.output.write(await sender.send(line) if isinstance(line, Request) else line)
                on_result()

        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(concurrency):
                    workers.create_task(work())
        except* (Stopped, OSError) as errors:
            raise errors.exceptions[0] from None


@contextlib.contextmanager
def open_batch(path: Path, output_path: Path, *, retry_failed: bool = False) -> Iterator[Batch]:
    """Yields the batch, with the results of earlier runs counted as done."""
    if not path.is_file():
        raise UsageError(f"{path} must be a regular file, because it is read twice")
    version = _version(path)
    # A byte that is not UTF-8 then fails its own line, and not the whole file.
    with path.open(encoding="utf-8", errors="surrogateescape") as source:
        wanted = _ids(source, path)
        with contextlib.closing(Output(output_path)) as output:
            output.resume(wanted, retry_failed=retry_failed)
            yield Batch(source, output, len(wanted))
    if _version(path) != version:
        raise UsageError(f"{path} changed during the run: run the same command again")


def _ids(source: TextIO, path: Path) -> set[str]:
    """Returns the id of each line's result, or raises if this is not a batch file at all."""
    ids, has_request, first_error = set(), False, ""
    for line in parse(source):
        ids.add(line.id)
        if isinstance(line, Result) and line.error:
            first_error = first_error or line.error.message
        else:
            has_request = True
    if not has_request:
        expected = "UTF-8 text with one JSON object on each line"
        raise UsageError(
            f"{path} has no valid request: it must be {expected}. {first_error}".strip()
        )
    return ids


def _version(path: Path) -> tuple[int, int]:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns

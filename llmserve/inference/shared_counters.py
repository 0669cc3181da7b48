"""Keeps admission control's counters in memory that all of a server's workers share."""

import fcntl
import mmap
from pathlib import Path

_CELL_BYTES = 8


class SharedCounters:
    """Each worker has a row of its own, so that what a dead one held can be cleared.

    A `with` block locks the counters.
    """

    def __init__(
        self, columns: int, file: Path | None = None, workers: int = 1, worker: int = 0
    ) -> None:
        self.is_shared = workers > 1
        size = (workers + 1) * columns * _CELL_BYTES
        self._file = file.open("a+b") if file else None
        if self._file:
            self._file.truncate(size)
        cells = memoryview(mmap.mmap(self._file.fileno() if self._file else -1, size)).cast("d")
        self.common, *self._rows = (cells[at * columns :][:columns] for at in range(workers + 1))
        self.own = self._rows[worker]

    def total(self, column: int) -> float:
        return sum(row[column] for row in self._rows)

    def clear(self, worker: int) -> None:
        for column in range(len(self.own)):
            self._rows[worker][column] = 0

    def __enter__(self) -> None:
        if self._file:
            fcntl.flock(self._file, fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        if self._file:
            fcntl.flock(self._file, fcntl.LOCK_UN)

"""Keeps admission control's counters in memory that all of a server's workers share."""

import fcntl
import mmap
import os
from pathlib import Path

_CELL_BYTES = 8


class SharedCounters:
    """Each worker has a row of its own, so that what a dead one held can be cleared.

    A `with` block locks the counters. A column's cells lie together, so columns can be added.
    """

    def __init__(
        self, columns: int, file: Path | None = None, workers: int = 1, worker: int = 0
    ) -> None:
        self.is_shared = workers > 1
        self._file = file.open("a+b") if file else None
        self._height, self._worker = workers + 1, worker
        self._memory: bytearray | mmap.mmap = bytearray()
        self._grow(columns)

    def reserve(self, columns: int) -> None:
        """Makes sure that this many columns exist. The caller must not hold the lock."""
        if columns > len(self.own):
            self._grow(2 * columns)

    def total(self, column: int) -> float:
        return sum(row[column] for row in self.rows)

    def clear(self, worker: int) -> None:
        self._grow(0)  # The worker may have added columns.
        for column in range(len(self.own)):
            self.rows[worker][column] = 0

    def _grow(self, columns: int) -> None:
        size = columns * self._height * _CELL_BYTES
        if self._file:
            with self:
                if os.fstat(self._file.fileno()).st_size < size:
                    self._file.truncate(size)
                self._memory = mmap.mmap(self._file.fileno(), 0)
        else:
            self._memory = bytearray(self._memory).ljust(size, b"\0")
        cells = memoryview(self._memory).cast("d")
        self.common, *self.rows = (cells[at :: self._height] for at in range(self._height))
        self.own: memoryview[float] = self.rows[self._worker]

    def __enter__(self) -> None:
        if self._file:
            fcntl.flock(self._file, fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        if self._file:
            fcntl.flock(self._file, fcntl.LOCK_UN)

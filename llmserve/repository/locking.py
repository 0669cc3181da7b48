"""Makes writes safe among the processes that share a repository."""

import contextlib
import fcntl
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

_LOCK_FILE = ".llmserve.lock"
# A holder only renames a few files, so a lock that has stayed this long has lost its process.
_ABANDONED_SECONDS = 10


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Holds an exclusive lock on the folder, or raises `OSError`."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Earlier releases take only this lock. A network file system may refuse it, or grant it
        # on each host at once, so it is the lock file that counts.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        _create_when_free(folder / _LOCK_FILE)
        try:
            yield
        finally:
            (folder / _LOCK_FILE).unlink(missing_ok=True)
    finally:
        os.close(descriptor)


def _create_when_free(lock: Path) -> None:
    # The wait is timed here, because the file's own time comes from another host's clock.
    holder, since = None, 0.0
    while True:
        with contextlib.suppress(FileExistsError):
            lock.touch(exist_ok=False)
            return
        with contextlib.suppress(FileNotFoundError):
            status = lock.lstat()
            if holder != (status.st_ino, status.st_mtime_ns):
                holder, since = (status.st_ino, status.st_mtime_ns), time.monotonic()
            elif time.monotonic() - since > _ABANDONED_SECONDS:
                lock.unlink()
        time.sleep(0.01)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary file to write, and then renames it over `path` in one step."""
    draft = path.with_name(f".{secrets.token_hex(4)}.draft")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

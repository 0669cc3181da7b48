"""Changes the file that lists a version's run-time adapters."""

import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from llmserve.errors import RepositoryError
from llmserve.protocol.adapters import AdapterList, read_adapters
from llmserve.repository.locking import locked, replacing


def stored_adapters(file: Path) -> AdapterList:
    try:
        return read_adapters(file)
    except ValueError as error:
        raise RepositoryError(str(error)) from error


def update_adapters(file: Path, change: Callable[[AdapterList], object]) -> None:
    """Lets `change` edit the list under the repository's lock. If it raises, nothing is written."""
    try:
        with locked(file.parent):
            listed = stored_adapters(file)
            listed.pending = [entry for entry in listed.pending if time.time() < entry[1]]
            change(listed)
            if listed == AdapterList():
                file.unlink(missing_ok=True)
                return
            with replacing(file) as draft:
                draft.write_bytes(msgspec.json.format(msgspec.json.encode(listed)) + b"\n")
    except OSError as error:
        raise RepositoryError(f"cannot write in the repository: {error.strerror}") from error

"""Other people's libraries: they are extras, and their errors are not fit to show as they are."""

import importlib
from pathlib import Path
from typing import Any

from llmserve.repository.errors import RepositoryError

_LONGEST_REASON = 300


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise RepositoryError(
            f"this needs llmserve's '{name}' extra, or: pip install {name}"
        ) from error


def corrupt(path: Path, kind: str, reason: object) -> RepositoryError:
    first_line = str(reason).strip().partition("\n")[0][:_LONGEST_REASON]
    printable = "".join(filter(str.isprintable, first_line))
    return RepositoryError(f"{path} is not a valid {kind}: {printable}")

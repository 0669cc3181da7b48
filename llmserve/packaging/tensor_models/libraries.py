"""Imports the optional libraries that read model files, and tidies their errors."""

import importlib
from pathlib import Path
from typing import Any

from llmserve.errors import RepositoryError

_MAX_REASON_LENGTH = 300


def import_extra(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise RepositoryError(f"this KIND needs {name}: add llmserve's '{name}' extra") from error


def invalid_file(path: Path, kind: str, reason: object) -> RepositoryError:
    first_line = str(reason).strip().partition("\n")[0][:_MAX_REASON_LENGTH]
    printable = "".join(filter(str.isprintable, first_line))
    return RepositoryError(f"{path} is not a valid {kind}: {printable}")

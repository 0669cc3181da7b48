"""Defines the file that lists a version's run-time LoRA adapters, and what engines say of them.

Frontends write the file, and every engine follows it. Adapters stay out of the model card, so a
change to them neither fails the tasks that are on their way nor rebuilds a tokenizer.
"""

from pathlib import Path

import msgspec
from msgspec import Struct

RUNTIME_ADAPTERS = "runtime_adapters"
"""An engine that follows the file has this in its card's `extensions`."""


class Adapter(Struct, frozen=True):
    id: str
    """Each load gets a new id, so that nothing cached for a name outlives the name's weights."""
    path: str
    digest: str | None = None
    """Once this is set, an engine refuses files that have another SHA-256."""


class AdapterList(Struct):
    adapters: dict[str, Adapter | None] = {}
    """These override `multi_lora.json`. None unloads an adapter that is named there."""
    pending: list[tuple[Adapter, float]] = []
    """Engines load each of these without serving it, and drop it at the time beside it."""


class AdapterReport(Struct):
    """Describes the adapters of one engine."""

    serving: dict[str, str] = {}
    """This maps each name to its id. An adapter in `multi_lora.json` has its name as its id."""
    loading: list[str] = []
    digests: dict[str, str] = {}
    """The ids that have loaded are here, and those that have failed are in `errors`."""
    errors: dict[str, str] = {}


def adapter_file(model_folder: Path, version: str) -> Path:
    """The file is beside the model's folder, as Triton restarts a model whose folder changes."""
    return model_folder.with_name(f"{model_folder.name}.{version}.adapters.json")


def read_adapters(file: Path) -> AdapterList:
    """Returns an empty list if there is no file, and raises `ValueError` if it is unreadable."""
    try:
        return msgspec.json.decode(file.read_bytes(), type=AdapterList)
    except FileNotFoundError:
        return AdapterList()
    except (OSError, msgspec.DecodeError) as error:
        raise ValueError(f"cannot read {file.name} ({error}): mend it or delete it") from error

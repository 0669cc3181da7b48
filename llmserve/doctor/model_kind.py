"""Checks that a model's checkpoint is of a kind that its engine serves."""

from collections.abc import Mapping
from typing import Any

from llmserve.repository.source import file_of, is_in_object_store, json_of
from llmserve.worker.model_kind import unservable_reason


def kind_error(engine: str, arguments: Mapping[str, Any]) -> str | None:
    """Returns the sentence with which the engine would refuse the model of these `arguments`."""
    source, revision = arguments["model"], arguments.get("revision")
    if is_in_object_store(source):
        return None
    revision = revision and str(revision)
    has_modules = bool(file_of(source, "modules.json", revision))
    return unservable_reason(
        engine, arguments, json_of(source, "config.json", revision), has_modules
    )

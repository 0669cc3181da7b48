"""Reads the YAML file of settings."""

import difflib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from llmserve.errors import UsageError
from llmserve.repository.errors import RepositoryError
from llmserve.repository.profile import Profile
from llmserve.repository.yaml_file import read_yaml
from llmserve.runtime.declaration import Setting


def read_settings_file(file: Path, settings: Mapping[str, Setting]) -> dict[str, Any]:
    """Returns the file's values by setting, with each path made relative to the file."""

    def absolute(path: Any) -> Any:
        is_path = isinstance(path, str) and path and "://" not in path
        return str(file.parent.absolute() / Path(path).expanduser()) if is_path else path

    def read(mapping: dict[Any, Any], known: Collection[str], where: str) -> dict[str, Any]:
        values = {str(name).replace("-", "_"): value for name, value in mapping.items()}
        if unknown := sorted(values.keys() - known):
            close = difflib.get_close_matches(unknown[0].lower(), known, n=1)
            advice = f": did you mean '{close[0]}'?" if close else ""
            raise UsageError(f"{where} has the unknown setting '{unknown[0]}'{advice}")
        for name in values.keys() & settings.keys():
            if settings[name].refuses_empty and values[name] in (None, []):
                raise UsageError(f"'{name}' in {file} is empty: give a key, or remove the line")
            if settings[name].is_path:
                values[name] = absolute(values[name])
        # A tokenizer that is not a folder is a Hugging Face id.
        if isinstance(folder := absolute(values.get("tokenizer")), str) and Path(folder).is_dir():
            values["tokenizer"] = folder
        if isinstance(adapters := values.get("adapters"), dict):
            values["adapters"] = {name: absolute(path) for name, path in adapters.items()}
        if isinstance(profiles := values.get("profiles"), dict):
            values["profiles"] = {
                str(model): read(profile, Profile.model_fields, f"'{model}' in {file}")
                if isinstance(profile, dict)
                else profile
                for model, profile in profiles.items()
            }
        return values

    try:
        document = read_yaml(file)
    except RepositoryError as error:
        raise UsageError(str(error)) from error
    if not isinstance(document, dict | None):
        raise UsageError(f"{file} must hold settings, one `name: value` to a line")
    return read(document or {}, settings, str(file))

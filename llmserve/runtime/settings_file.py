"""The YAML file of settings."""

import difflib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from llmserve.errors import UsageError
from llmserve.repository.errors import RepositoryError
from llmserve.repository.profile import Profile
from llmserve.repository.yaml_file import read_yaml

_PATHS = (
    *("model_repository", "chat_template", "tls_cert", "tls_key"),
    *("api_key_file", "admin_key_file"),
    *("triton_ca", "triton_client_cert", "triton_client_key"),
)


def read_settings_file(file: Path, known: Collection[str]) -> dict[str, Any]:
    try:
        document = read_yaml(file)
    except RepositoryError as error:
        raise UsageError(str(error)) from error
    if not isinstance(document, dict | None):
        raise UsageError(f"{file} must hold settings, one `name: value` to a line")
    values = _section(document or {}, known, file, str(file))
    for name in ("api_key", "api_key_file", "admin_key", "admin_key_file", "openai_restricted_api"):
        if values.get(name, "") in (None, []):
            raise UsageError(f"'{name}' in {file} is empty: give a key, or remove the line")
    if isinstance(profiles := values.get("profiles"), dict):
        values["profiles"] = {
            str(model): _section(profile, Profile.model_fields, file, f"'{model}' in {file}")
            if isinstance(profile, dict)
            else profile
            for model, profile in profiles.items()
        }
    return values


def _section(
    given: dict[Any, Any], known: Collection[str], file: Path, where: str
) -> dict[str, Any]:
    """Its paths are relative to the file."""

    def beside(path: Any) -> Any:
        is_path = isinstance(path, str) and path and "://" not in path
        return str(file.parent.absolute() / Path(path).expanduser()) if is_path else path

    values = {str(name).replace("-", "_"): value for name, value in given.items()}
    for name in sorted(values.keys() - known):
        close = difflib.get_close_matches(name.lower(), known, n=1)
        advice = f": did you mean '{close[0]}'?" if close else ""
        raise UsageError(f"{where} has the unknown setting '{name}'{advice}")
    values |= {name: beside(values[name]) for name in _PATHS if name in values}
    if isinstance(folder := beside(values.get("tokenizer")), str) and Path(folder).is_dir():
        values["tokenizer"] = folder
    if isinstance(adapters := values.get("adapters"), dict):
        values["adapters"] = {name: beside(path) for name, path in adapters.items()}
    return values

"""Reads a YAML file of settings, which may also be one that was written for `vllm serve`."""

import difflib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from llmserve.errors import UsageError
from llmserve.repository.profile import Profile
from llmserve.repository.yaml_file import read_yaml
from llmserve.runtime.declaration import Setting
from llmserve.runtime.model_settings import ModelSettings
from llmserve.runtime.vllm_options import engine_options, option_kinds, with_translated

# A MODEL runs on llmserve's backend, so its profile has none of the keys for other backends.
_PROFILE_KEYS = {
    *("aliases", "chat_template", "context_length", "default_chat_template_kwargs"),
    *("reasoning_parser", "tool_call_parser"),
}
_MODEL_KEYS = ModelSettings.model_fields.keys() - {"profile"} | _PROFILE_KEYS


def read_settings_file(file: Path, settings: Mapping[str, Setting]) -> dict[str, Any]:
    """Returns the file's values by setting, with each path made relative to the file."""
    document = read_yaml(file)
    if not isinstance(document, dict | None):
        raise UsageError(f"{file} must hold settings, one `name: value` to a line")
    reader = _Reader(file, settings)
    vllm_names = option_kinds() if "engine_args" in settings else ()
    values = reader.read(document or {}, settings, str(file), vllm_names)
    if isinstance(profiles := values.get("profiles"), dict):
        values["profiles"] = {name: reader.profile(name, given) for name, given in profiles.items()}
    if isinstance(models := values.get("models"), list | dict):
        values["models"] = list(map(reader.model, models if isinstance(models, list) else [models]))
    return values


class _Reader:
    def __init__(self, file: Path, settings: Mapping[str, Setting]) -> None:
        self._file, self._settings = file, settings

    def profile(self, name: str, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return self.read(given, Profile.model_fields, f"'{name}' in {self._file}")

    def model(self, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        where = f"an item of 'models' in {self._file}"
        values = self.read(given, _MODEL_KEYS, where, engine_options() - self._settings.keys())
        profile = {key: values.pop(key) for key in _PROFILE_KEYS.intersection(values)}
        return values | {"profile": profile}

    def read(
        self, mapping: dict[str, Any], own: Collection[str], where: str, vllm: Collection[str] = ()
    ) -> dict[str, Any]:
        """Checks that each key is one of `own`, or a `vllm` option, which it translates."""
        spellings: dict[str, str] = {}
        for written in mapping:
            if (first := spellings.setdefault(written.replace("-", "_"), written)) != written:
                raise UsageError(f"{where} sets both '{first}' and '{written}': keep one of them")
        values = {name: mapping[written] for name, written in spellings.items()}
        for name in [name for name in values if name[:3] == "no_" and name[3:] in vllm]:
            if values[name] is True and option_kinds()[name[3:]] == "switch":
                spellings[name[3:]], values[name[3:]] = spellings[name], not values.pop(name)
        if unknown := sorted(values.keys() - {*own, *vllm}):
            close = difflib.get_close_matches(unknown[0].lower(), [*own, *vllm], n=1)
            advice = f": did you mean '{close[0]}'?" if close else ""
            raise UsageError(f"{where} has the unknown setting '{unknown[0]}'{advice}")
        if values.keys() - own and not isinstance(values.get("engine_args"), dict | None):
            raise UsageError(f"'engine_args' in {where} must be a mapping")
        values = with_translated(values, own, lambda name: f"'{spellings[name]}' in {where}")
        for name in values.keys() & self._settings.keys():
            if self._settings[name].refuses_empty and values[name] in (None, []):
                message = f"'{name}' in {self._file} is empty: give a key, or remove the line"
                raise UsageError(message)
            if self._settings[name].is_path:
                values[name] = self._absolute(values[name])
        # A tokenizer that is not a folder is a Hugging Face id.
        folder = self._absolute(values.get("tokenizer"))
        if isinstance(folder, str) and Path(folder).is_dir():
            values["tokenizer"] = folder
        if isinstance(adapters := values.get("adapters"), dict):
            values["adapters"] = {name: self._absolute(path) for name, path in adapters.items()}
        return values

    def _absolute(self, path: Any) -> Any:
        if not (isinstance(path, str) and path and "://" not in path):
            return path
        # `Path.expanduser` would raise an error for an unknown user.
        return str(self._file.parent.absolute() / os.path.expanduser(path))  # noqa: PTH111

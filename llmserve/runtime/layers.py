"""Merges flags, `LLMSERVE_*` variables, a YAML file and `TRITON_*` variables into the settings.

pydantic-settings is not used, because each of its sources would have to be replaced: it wants JSON
in a list's variable, splits a flag's value at commas, merges nested engine arguments, and cannot
say which source an invalid value came from.
"""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from pydantic import ValidationError

from llmserve.errors import UsageError
from llmserve.runtime.declaration import Setting, settings_of
from llmserve.runtime.placeholders import has_variable, stands_for_a_secret
from llmserve.runtime.settings import TritonSettings, json_or_text
from llmserve.runtime.settings_file import read_settings_file
from llmserve.runtime.vllm_options import with_translated

_MODEL_SOURCES = {"models", "model_repository", "triton_url"}
_TRITON_METRICS_PORT = 8002

_S = TypeVar("_S", bound=TritonSettings)


def load_settings(
    model: type[_S], flags: Mapping[str, Any], environment: Mapping[str, str], file: Path | None
) -> _S:
    """Returns the settings, or raises a `UsageError` that names the source of the mistake."""
    settings = settings_of(model)
    variables = {name: environment.get(setting.variable) for name, setting in settings.items()}
    layers: list[tuple[Mapping[str, Any], Callable[[Setting], str]]] = [  # The last one wins.
        (read_settings_file(file, settings) if file else {}, lambda s: f"'{s.name}' in {file}"),
        (variables, lambda s: s.variable),
        (_translated_flags(flags, settings), lambda s: str(s.flag)),
    ]
    given: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for layer, origin_of in layers:
        values = {name: value for name, value in layer.items() if value not in (None, (), [])}
        if values.keys() & _MODEL_SOURCES:  # Any one of these overrides all three.
            given = {name: value for name, value in given.items() if name not in _MODEL_SOURCES}
        for name, value in values.items():
            origins[name] = origin_of(settings[name])
            if kind := settings[name].pairs:
                pairs = key_values(value, origins[name], as_json=kind == "json")
                value = given.get(name, {}) | pairs
            given[name] = value
            if "models" not in values:
                _override_in_models(given.get("models"), name, pairs if kind else value)
    for name, value in given.items():
        is_secret = not model.model_fields[name].repr
        if any(map(stands_for_a_secret if is_secret else has_variable, _texts(value))):
            advice = f"write the value itself, or set {settings[name].variable} to it"
            raise UsageError(f"{origins[name]}: llmserve does not fill in placeholders: {advice}")
    for name, variable, value in list(_fallbacks(environment, given, "triton_url" in settings)):
        if value and name in settings and name not in given:
            given[name], origins[name] = value, variable
    try:
        return model.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        if first["type"] == "string_type" and not isinstance(first["input"], list | dict | None):
            reason = f"it was read as {type(first['input']).__name__}, not text: put it in quotes"
        if not first["loc"]:
            raise UsageError(reason) from error
        name, *inside = map(str, first["loc"])
        if name == "models":  # Only a model with settings of its own has keys to name.
            inside = inside[2:] and [inside[0], *(key for key in inside[2:] if key != "profile")]
        where = f", {'.'.join(inside)}" if name in ("profiles", "models") and inside else ""
        raise UsageError(f"{origins[name]}{where}: {reason}") from error


def _override_in_models(models: Any, name: str, value: Any) -> None:
    """Lets a source above the file override what the file's models set for themselves."""
    # A tokenizer belongs to one model, so with several the shared setting replaces none.
    if not isinstance(models, list) or (name == "tokenizer" and len(models) > 1):
        return
    for model in models:
        if isinstance(model, dict):
            for own in (model, model["profile"]):
                if isinstance(value, dict) and isinstance(own.get(name), dict):
                    own[name] = own[name] | value
                else:
                    own.pop(name, None)


def _translated_flags(flags: Mapping[str, Any], settings: Mapping[str, Setting]) -> dict[str, Any]:
    given = {name: value for name, value in flags.items() if value not in (None, (), [])}
    if "engine_args" in given:
        given["engine_args"] = key_values(given["engine_args"], "--engine-arg", as_json=True)
    return with_translated(given, settings, lambda name: f"--{name.replace('_', '-')}")


def _texts(value: Any, depth: int = 4) -> Iterator[str]:
    """Yields the strings in a value. The depth is limited, as a YAML list can contain itself."""
    value = json_or_text(value) if isinstance(value, str) and value.startswith("[") else value
    if isinstance(value, str):
        yield value
    elif depth and isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item, depth - 1)


def key_values(given: Any, origin: str, *, as_json: bool = False) -> dict[str, Any]:
    """Returns the pairs of a mapping, of a JSON object, or of one or more KEY=VALUE strings."""
    given = json_or_text(given)
    listed = given if isinstance(given, list | tuple) else [given]
    if len(listed) == 1 and isinstance(whole := json_or_text(listed[0]), dict):
        return whole
    pairs = [str(pair).partition("=") for pair in listed]
    if not all(key and equals for key, equals, _ in pairs):
        raise UsageError(f"{origin}: expected KEY=VALUE")
    if as_json:
        return {key.replace("-", "_"): json_or_text(value) for key, _, value in pairs}
    return {key: value for key, _, value in pairs}


def _fallbacks(
    environment: Mapping[str, str], given: Mapping[str, Any], may_connect: bool
) -> Iterator[tuple[str, str, Any]]:
    """Yields a setting's name, another program's variable that it falls back to, and the value.

    Other programs read these variables too, so one that does not apply is ignored, not refused.
    """

    def read(name: str, variable: str) -> tuple[str, str, Any]:
        return name, variable, environment.get(variable)

    is_remote = "triton_url" in given
    if not given.keys() & _MODEL_SOURCES:
        is_remote = may_connect and bool(environment.get("TRITON_URL"))
        yield read("triton_url", "TRITON_URL")
        if not is_remote or Path(environment.get("TRITON_MODEL_REPOSITORY", "")).is_dir():
            yield read("model_repository", "TRITON_MODEL_REPOSITORY")
    if "models" in given:
        yield read("max_batch_size", "TRITON_MAX_BATCH_SIZE")
        if "api_key_file" not in given:  # A server that takes the place of vLLM's must not be open.
            yield read("api_key", "VLLM_API_KEY")
    if not is_remote:
        yield read("gpu", "TRITON_GPU_ENABLED")
    if url := environment.get("TRITON_HTTP_URL"):
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            host = parts.netloc.removesuffix(f":{parts.port}")
        except ValueError as error:
            raise UsageError(f"TRITON_HTTP_URL: {error}") from error
        has_several = isinstance(urls := given.get("triton_url"), list | tuple) and len(urls) > 1
        if not is_remote:
            yield "kserve_http_port", "TRITON_HTTP_URL", parts.port
        elif not has_several:  # With several Tritons, nothing says which one the URL names.
            metrics = f"{parts.scheme}://{host}:{_TRITON_METRICS_PORT}"
            yield "triton_metrics_url", "TRITON_HTTP_URL", metrics

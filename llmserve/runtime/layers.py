"""Settings from flags, `LLMSERVE_*` variables, a file and `TRITON_*` variables, in that order."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from pydantic import ValidationError

from llmserve.errors import UsageError
from llmserve.runtime.settings import TritonSettings
from llmserve.runtime.settings_file import read_settings_file

_SOURCES_OF_MODELS = ("models", "model_repository", "triton_url")
_TRITON_METRICS_PORT = 8002

_Shape = TypeVar("_Shape", bound=TritonSettings)


def load_settings(
    shape: type[_Shape], flags: Mapping[str, Any], environment: Mapping[str, str], file: Path | None
) -> _Shape:
    names = shape.model_fields
    variables = {name: environment.get(f"LLMSERVE_{name.upper()}") for name in names}
    layers: list[tuple[Callable[[str], str], Mapping[str, Any]]] = [
        (lambda name: f"'{name}' in {file}", read_settings_file(file, names) if file else {}),
        (lambda name: f"LLMSERVE_{name.upper()}", variables),
        (_flag, flags),
    ]
    given: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for origin, layer in layers:
        values = {name: value for name, value in layer.items() if value not in (None, (), [])}
        if not values.keys().isdisjoint(_SOURCES_OF_MODELS):  # Any one overrides all three.
            given = {name: value for name, value in given.items() if name not in _SOURCES_OF_MODELS}
        for name in values.keys() & {"engine_args", "triton_header"}:  # These add up, key by key.
            pairs = key_values(values[name], origin(name), as_json=name == "engine_args")
            values[name] = given.get(name, {}) | pairs
        for name in values.keys() & {"profiles", "openai_restricted_api"}:
            values[name] = _json_or_text(values[name])
        given |= values
        origins |= {name: origin(name) for name in values}
    for name, variable, value in list(_triton_defaults(environment, given, "triton_url" in names)):
        if name in names and name not in given:
            given[name], origins[name] = value, variable
    try:
        return shape.model_validate(given)
    except ValidationError as error:
        fault = error.errors()[0]
        reason = fault["msg"].removeprefix("Value error, ")
        if not fault["loc"]:
            raise UsageError(reason) from error
        name, *inside = map(str, fault["loc"])
        where = f", {'.'.join(inside)}" if name == "profiles" and inside else ""
        raise UsageError(f"{origins[name]}{where}: {reason}") from error


def key_values(given: Any, origin: str, *, as_json: bool = False) -> dict[str, Any]:
    given = _json_or_text(given)
    if isinstance(given, dict):
        return given
    listed = given if isinstance(given, list | tuple) else [given]
    pairs = [str(pair).partition("=") for pair in listed]
    if not all(key and equals for key, equals, _ in pairs):
        raise UsageError(f"{origin}: expected KEY=VALUE")
    if as_json:
        return {key.replace("-", "_"): _json_or_text(value) for key, _, value in pairs}
    return {key: value for key, _, value in pairs}


def _triton_defaults(
    environment: Mapping[str, str], given: Mapping[str, Any], may_connect: bool
) -> Iterator[tuple[str, str, Any]]:
    """Other programs read these too, so each counts only where it applies."""

    def default(name: str, variable: str) -> Iterator[tuple[str, str, Any]]:
        if value := environment.get(variable):
            yield name, variable, value

    is_remote = "triton_url" in given
    if given.keys().isdisjoint(_SOURCES_OF_MODELS):
        is_remote = may_connect and bool(environment.get("TRITON_URL"))
        yield from default("triton_url", "TRITON_URL")
        if not is_remote or Path(environment.get("TRITON_MODEL_REPOSITORY", "")).is_dir():
            yield from default("model_repository", "TRITON_MODEL_REPOSITORY")
    if "models" in given:
        yield from default("max_batch_size", "TRITON_MAX_BATCH_SIZE")
    if not is_remote:
        yield from default("gpu", "TRITON_GPU_ENABLED")
    if url := environment.get("TRITON_HTTP_URL"):
        scheme, host, port = _split(url)
        if isinstance(urls := given.get("triton_url"), list | tuple) and len(urls) > 1:
            return  # It cannot be said which of them this is.
        if is_remote:
            metrics = f"{scheme}://{host}:{_TRITON_METRICS_PORT}"
            yield "triton_metrics_url", "TRITON_HTTP_URL", metrics
        elif port:
            yield "kserve_http_port", "TRITON_HTTP_URL", port


def _split(url: str) -> tuple[str, str, int | None]:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        return parts.scheme, parts.netloc.removesuffix(f":{parts.port}"), parts.port
    except ValueError as error:
        raise UsageError(f"TRITON_HTTP_URL: {error}") from error


def _flag(name: str) -> str:
    return {"models": "MODEL", "engine_args": "--engine-arg"}.get(
        name, f"--{name.replace('_', '-')}"
    )


def _json_or_text(given: Any) -> Any:
    try:
        return json.loads(given) if isinstance(given, str) else given
    except ValueError:
        return given

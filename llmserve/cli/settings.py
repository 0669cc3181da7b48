"""The settings of `serve`, from flags, `LLMSERVE_*` variables and a file, in that order."""

import difflib
import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    field_validator,
    model_validator,
)

from llmserve.cli.errors import UsageError

_Names = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given]),
]
_PACKAGING = ("engine", "engine_args", "engine_python", "served_model_name")


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    models: _Names = []
    model_repository: Path | None = None
    engine: Literal["auto", "vllm", "transformers", "synthetic"] = "auto"
    engine_args: dict[str, JsonValue] = {}
    engine_python: Path | None = None
    served_model_name: _Names = []
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 9000
    api_key: _Names = Field([], repr=False)
    public_metrics: bool = False
    tool_call_parser: Literal["auto", "hermes", "llama3", "mistral", "generic"] = "auto"
    schema_in_prompt: bool = True
    ignore_unknown_fields: bool = False
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    @field_validator("engine_python")
    @classmethod
    def _find_interpreter(cls, given: Path | None) -> Path | None:
        if given is None:
            return None
        if not (found := shutil.which(given.expanduser())):
            raise ValueError(f"{given} is not an executable")
        return Path(found).absolute()  # Not resolved: that would leave a virtual environment.

    @model_validator(mode="after")
    def _one_source_of_models(self) -> Self:
        if bool(self.models) == bool(self.model_repository):
            raise ValueError(
                "give either a MODEL, such as a Hugging Face id, or --model-repository"
            )
        if self.model_repository:
            for name in self.model_fields_set.intersection(_PACKAGING):
                raise ValueError(
                    f"'{name}' applies only to MODELs: in a repository, each model's config.pbtxt"
                    " and model.json say this"
                )
        if self.served_model_name and len(self.served_model_name) != len(self.models):
            raise ValueError("give --served-model-name once for each MODEL")
        if "model" in self.engine_args:
            raise ValueError("give the model as MODEL, not as an engine argument")
        return self


def load_settings(
    flags: Mapping[str, Any], environment: Mapping[str, str], file: Path | None
) -> Settings:
    variables = {
        name: environment.get(f"LLMSERVE_{name.upper()}") for name in Settings.model_fields
    }
    layers: list[tuple[Callable[[str], str], Mapping[str, Any]]] = [
        (lambda name: f"'{name}' in {file}", _read_file(file) if file else {}),
        (lambda name: f"LLMSERVE_{name.upper()}", variables),
        (_flag, flags),
    ]
    given: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for origin, layer in layers:
        values = {name: value for name, value in layer.items() if value not in (None, (), [])}
        if values.keys() & {"models", "model_repository"}:  # Either one overrides both.
            given.pop("models", None)
            given.pop("model_repository", None)
        if "engine_args" in values:  # These add up, key by key.
            arguments = _engine_arguments(values["engine_args"], origin("engine_args"))
            values["engine_args"] = given.get("engine_args", {}) | arguments
        given |= values
        origins |= {name: origin(name) for name in values}
    try:
        return Settings.model_validate(given)
    except ValidationError as error:
        fault = error.errors()[0]
        reason = fault["msg"].removeprefix("Value error, ")
        where = f"{origins[str(fault['loc'][0])]}: " if fault["loc"] else ""
        raise UsageError(f"{where}{reason}") from error


def _flag(name: str) -> str:
    return {"models": "MODEL", "engine_args": "--engine-arg"}.get(
        name, f"--{name.replace('_', '-')}"
    )


def _engine_arguments(given: Any, origin: str) -> dict[str, Any]:
    if isinstance(given, str):
        given = _json_or_text(given)
    if isinstance(given, dict):
        return given
    if not isinstance(given, list | tuple):
        raise UsageError(f"{origin}: expected an object of keys and values")
    pairs = [str(pair).partition("=") for pair in given]
    if not all(key and equals for key, equals, _ in pairs):
        raise UsageError(f"{origin}: expected KEY=VALUE")
    return {key.replace("-", "_"): _json_or_text(value) for key, _, value in pairs}


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


class _StrictLoader(yaml.SafeLoader):
    """PyYAML lets the later of two equal keys win in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(
                    None, None, f"'{key.value}' is set twice", key.start_mark
                )
        return super().construct_mapping(node, deep)


def _read_file(file: Path) -> dict[str, Any]:
    try:
        document = yaml.load(file.read_bytes(), _StrictLoader)
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{file}{line}: {error.problem}") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{file} is not UTF-8 or UTF-16 text: save it as UTF-8") from error
    if not isinstance(document, dict | None):
        raise UsageError(f"{file} must hold settings, one `name: value` to a line")
    values = {str(name).replace("-", "_"): value for name, value in (document or {}).items()}
    for name in values.keys() - Settings.model_fields.keys():
        close = difflib.get_close_matches(name.lower(), Settings.model_fields, n=1)
        advice = f": did you mean '{close[0]}'?" if close else ""
        raise UsageError(f"{file} has the unknown setting '{name}'{advice}")
    if values.get("api_key", "") in (None, []):
        raise UsageError(f"'api_key' in {file} is empty: give a key, or remove the line")
    if isinstance(repository := values.get("model_repository"), str):
        values["model_repository"] = file.parent / Path(repository).expanduser()
    return values

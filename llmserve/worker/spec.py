"""Reads and checks a model version's `model.json` and `multi_lora.json`."""

import difflib
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import Any, Self, TypeVar, get_args

import msgspec

from llmserve.worker.engine_table import ENGINES
from llmserve.worker.placement import Instance
from llmserve.worker.wire import RESTARTS_PARAMETER

INERT_KEYS = ("disable_log_requests",)
"""NVIDIA's sample has this key, which vLLM has dropped. It never changed any output."""
_PARAMETERS = ("engine", "engine_python")
# These switch on features of the stock backend that llmserve's always has.
_ALWAYS_ON = ("REPORT_CUSTOM_METRICS", "ENABLE_VLLM_HEALTH_CHECK")
_Options = TypeVar("_Options", bound=msgspec.Struct)


class LoadError(Exception):
    """The message is one line that tells the operator what to change."""


class DuplicateKey(LoadError):
    pass


@dataclass(frozen=True)
class ModelSpec:
    """Holds `model.json`, which has vLLM's engine arguments, as for Triton's stock backend."""

    arguments: dict[str, Any]
    adapters: dict[str, str] = field(default_factory=dict)
    """This maps each LoRA adapter in `multi_lora.json` to its folder or Hugging Face id."""
    instance: Instance = field(default_factory=Instance)
    reasoning_parser: str | None = None
    """This key is for the frontend. Given it, vLLM would ignore a grammar during reasoning."""
    enable_lora: bool = False
    """`model.json` asks for LoRA, so that adapters can be loaded later even if it has none now."""

    @classmethod
    def read(cls, name: str, folder: Path) -> Self:
        def located(given: str) -> str:
            return str(folder / given) if (folder / given).is_dir() else given

        arguments = _read_object(folder / "model.json")
        if not isinstance(arguments.get("model"), str):
            raise LoadError('model.json needs a "model": a Hugging Face id or a folder')
        for key in INERT_KEYS:
            arguments.pop(key, None)
        for key in ("model", "tokenizer"):
            if isinstance(given := arguments.get(key), str):
                arguments[key] = located(given)
        served = arguments.get("served_model_name") or re.sub(r"(?<=.)@\d+$", "", name)
        arguments["served_model_name"] = _as_names(served)

        listing = folder / "multi_lora.json"
        # The stock backend takes "true" as well. Here the file alone is enough.
        lora = str(arguments.pop("enable_lora", "unset")).lower()
        adapters = _read_object(listing) if lora in ("true", "unset") and listing.exists() else {}
        if not all(isinstance(path, str) for path in adapters.values()):
            raise LoadError("multi_lora.json must map each adapter's name to its folder")
        adapters = {name: located(path) for name, path in adapters.items()}
        parser = arguments.pop("reasoning_parser", None)
        return cls(
            arguments,
            adapters,
            reasoning_parser=str(parser) if parser else None,
            enable_lora=lora == "true",
        )

    def refuse_unknown(self, engine: str, known: Collection[str]) -> None:
        for key in self.arguments:
            if key not in known:
                close = difflib.get_close_matches(key, known, n=1, cutoff=0.8)
                advice = f"did you mean '{close[0]}'?" if close else "remove it"
                refusal = f"the {engine} engine cannot honour '{key}' in model.json"
                raise LoadError(f"{refusal}: {advice}")

    def with_types(self, types: Mapping[str, object]) -> dict[str, Any]:
        """Returns the arguments with the types that vLLM's own flags would give them.

        vLLM would take "false" for true, and needs an object for some of its nested configurations.
        """
        arguments = dict(self.arguments)
        for key, value in self.arguments.items():
            for config in filter(is_dataclass, get_args(types[key]) or [types[key]]):
                if isinstance(value, dict) and key != "structured_outputs_config":
                    arguments[key] = config(**value)  # type: ignore[operator]
            for kind in (bool, int, float):
                if isinstance(value, str) and types[key] in (kind, kind | None):
                    try:
                        arguments[key] = msgspec.convert(value, kind, strict=False)
                    except msgspec.ValidationError as error:
                        raise LoadError(f"'{key}' in model.json: {error}") from error
        return arguments

    def parse(self, engine: str, options: type[_Options]) -> _Options:
        self.refuse_unknown(engine, list(options.__struct_fields__))
        try:
            return msgspec.convert(self.arguments, options, strict=False)
        except msgspec.ValidationError as error:
            raise LoadError(f"the {engine} engine cannot honour model.json: {error}") from error


def check_parameters(parameters: Mapping[str, str]) -> None:
    """Raises `LoadError` if `config.pbtxt` has an unknown parameter, or names an unknown engine."""
    for key in parameters:
        if key not in (*_PARAMETERS, *_ALWAYS_ON, RESTARTS_PARAMETER):
            known = " and ".join(_PARAMETERS)
            raise LoadError(f"config.pbtxt sets the parameter '{key}'; there are only {known}")
    if (name := parameters.get("engine", "auto")) not in ("auto", *ENGINES):
        raise LoadError(f"there is no engine '{name}': choose from auto, {', '.join(ENGINES)}")


def with_guidance(arguments: dict[str, Any]) -> dict[str, Any]:
    """Selects llguidance, since vLLM prefers xgrammar, which cannot read llmserve's grammars."""
    structured = {"backend": "guidance"}
    if arguments.get("structured_outputs_config") not in (None, {}, structured):
        raise LoadError(
            "llmserve sets 'structured_outputs_config' itself: remove it from model.json"
        )
    if arguments.get("logprobs_mode", "raw_logprobs") != "raw_logprobs":  # It would rescale them.
        raise LoadError("the vllm engine cannot honour 'logprobs_mode' in model.json: remove it")
    return arguments | {"structured_outputs_config": structured}


def _as_names(given: Any) -> list[str]:
    names = given if isinstance(given, list) else [given]
    if not all(isinstance(name, str) and name for name in names):
        raise LoadError("'served_model_name' in model.json must be a name or a list of names")
    return names


def _read_object(path: Path) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if repeated := next((key for key in keys if keys.count(key) > 1), None):
            raise DuplicateKey(f"{path.name} sets '{repeated}' twice")
        return dict(pairs)

    try:
        # From bytes, `json` recognises the byte order marks that Windows editors write.
        content = json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
    except OSError as error:
        raise LoadError(f"cannot read {path.parent.name}/{path.name}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path.name} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise LoadError(f"{path.name} must hold a JSON object")
    return content

"""Infers as much of a model's profile as its config and its files reveal."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from llmserve.errors import RepositoryError
from llmserve.repository.engine import BuiltEngine
from llmserve.repository.layout import PROFILE_PARAMETER
from llmserve.repository.profile import Profile
from llmserve.repository.reader import read_mapping


def infer_profile(parameters: Mapping[str, str], version_folder: Path | None) -> Profile:
    """Returns the profile. A remote Triton has only `parameters`, whose paths may not be local."""
    found = dict(_from_parameters(parameters))
    if version_folder:
        found |= _from_files(version_folder)
    profile = Profile()
    for name, value in found.items():
        with contextlib.suppress(ValidationError):  # `max_model_len` may be "auto", for one.
            profile = profile.updated(Profile.model_validate({name: value} if value else {}))
    with contextlib.suppress(ValidationError):
        packaged = Profile.model_validate_json(parameters.get(PROFILE_PARAMETER, "{}"))
        return packaged.updated(profile)
    return profile


def _from_parameters(parameters: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
    tokenizer = parameters.get("tokenizer_dir", "")
    if not Path(tokenizer).is_absolute() or Path(tokenizer).is_dir():
        yield "tokenizer", tokenizer
    if "gpt_model_type" in parameters and (engine := parameters.get("gpt_model_path")):
        with contextlib.suppress(RepositoryError):
            yield "context_length", BuiltEngine.read(Path(engine)).max_seq_len


def _from_files(folder: Path) -> dict[str, Any]:
    vllm, llm_api = read_mapping(folder / "model.json"), read_mapping(folder / "model.yaml")
    arguments = vllm or llm_api
    adapters = read_mapping(folder / "multi_lora.json")
    if vllm and str(vllm.get("enable_lora")).lower() != "true":
        adapters = {}
    is_guidance = vllm.get("structured_outputs_config") == {"backend": "guidance"}
    found = {
        "names": vllm.get("served_model_name"),
        # As in Triton's stock frontend, a relative path starts at the repository.
        "adapters": {name: str(folder.parents[1] / str(path)) for name, path in adapters.items()},
        "grammar_backend": "guidance" if is_guidance and not vllm.get("reasoning_parser") else None,
    }
    if source := arguments.get("tokenizer") or arguments.get("model"):
        own_revision = None if arguments.get("tokenizer") else arguments.get("revision")
        beside = folder / str(source)
        is_file = beside.is_file()  # The model may be one file, such as a GGUF.
        found |= {
            "tokenizer": str(beside) if beside.is_dir() else None if is_file else source,
            "tokenizer_revision": arguments.get("tokenizer_revision") or own_revision,
            "context_length": vllm.get("max_model_len") or llm_api.get("max_seq_len"),
        }
    return found

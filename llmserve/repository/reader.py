"""Reads the models, versions and config files in a repository's folders."""

import codecs
import contextlib
import copy
import json
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import yaml
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from llmserve.errors import RepositoryError
from llmserve.repository.layout import CONFIG, family_of, newest_of_each_family
from llmserve.triton.tensors import parameters_of

_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_STRING_OR_COMMENT = re.compile(r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|#.*""")
_PLATFORMS = {
    "onnxruntime_onnx": "onnxruntime",
    "pytorch_libtorch": "pytorch",
    "tensorflow_graphdef": "tensorflow",
    "tensorflow_savedmodel": "tensorflow",
    "tensorrt_plan": "tensorrt",
}
PLACEHOLDER = re.compile(r"\$\{\w+\}")


@dataclass(frozen=True)
class StoredModel:
    folder: Path
    config: ModelConfig

    @classmethod
    def read(cls, folder: Path) -> Self:
        has_config = (folder / CONFIG).exists()  # Some backends complete a missing config.
        return cls(folder, read_config(folder / CONFIG) if has_config else ModelConfig())

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def backend(self) -> str:
        return str(self.config.backend or _PLATFORMS.get(self.config.platform, ""))

    @property
    def parameters(self) -> dict[str, str]:
        return parameters_of(self.config)

    @property
    def has_model_json(self) -> bool:
        return self.backend in ("vllm", "llmserve")

    @property
    def is_trtllm_engine(self) -> bool:
        """Tells a TensorRT-LLM engine from `preprocessing`, which has a `gpt_model_path` too."""
        return "gpt_model_type" in self.config.parameters

    @property
    def served_folders(self) -> list[Path]:
        return [self.folder / str(version) for version in self.served_versions]

    @property
    def served_versions(self) -> list[int]:
        """Returns the versions that the model's policy loads, oldest first."""
        policy, versions = self.config.version_policy, versions_in(self.folder)
        if policy.HasField("specific"):
            versions = [version for version in versions if version in policy.specific.versions]
        elif not policy.HasField("all"):
            versions = versions[-(policy.latest.num_versions or 1) :]
        return versions

    @property
    def policy(self) -> str | None:
        """Returns `latest`, `all` or `specific`, or None if the config has no version policy."""
        return self.config.version_policy.WhichOneof("policy_choice")  # type: ignore[no-any-return]

    def with_versions(self, versions: Collection[int] | None) -> Self:
        """Returns a copy whose policy loads just these versions, if any are given."""
        config = copy.deepcopy(self.config)
        if versions:
            config.version_policy.specific.versions[:] = sorted(versions)
        return replace(self, config=config)


def checked_repository(repository: Path) -> Path:
    """Returns the absolute path of a folder of models, or raises `RepositoryError`."""
    if not repository.is_dir():
        raise RepositoryError(f"the model repository {repository} is not a folder")
    if (repository / CONFIG).exists():
        raise RepositoryError(f"{repository} is one model: give the folder that holds it")
    return repository.resolve()


def model_folders(repository: Path) -> list[Path]:
    return sorted(p for p in repository.iterdir() if p.is_dir() and not p.name.startswith("."))


def current_models(repository: Path) -> list[str]:
    """Returns the name of the newest Triton model in each family."""
    return newest_of_each_family(folder.name for folder in model_folders(repository))


def members_of(repository: Path, family: str) -> list[Path]:
    return [folder for folder in model_folders(repository) if family_of(folder.name) == family]


def newest_member(repository: Path, family: str) -> StoredModel | None:
    names = newest_of_each_family(folder.name for folder in members_of(repository, family))
    return StoredModel.read(repository / names[0]) if names else None


def stored_versions(repository: Path, family: str) -> dict[int, Path]:
    """Maps each of a family's versions to the folder of the Triton model that has it."""
    members = members_of(repository, family)
    return dict(sorted((version, folder) for folder in members for version in versions_in(folder)))


def versions_in(folder: Path) -> list[int]:
    names = (path.name for path in folder.iterdir() if path.is_dir())
    return sorted(int(name) for name in names if re.fullmatch(r"0|[1-9][0-9]*", name))


def read_config(path: Path) -> ModelConfig:
    text = read_plain_utf8(path, errors="replace")  # Triton takes any bytes in a comment.
    if unfilled := PLACEHOLDER.findall(_STRING_OR_COMMENT.sub("", text)):
        raise RepositoryError(
            f"{path.name} still has the placeholders {', '.join(dict.fromkeys(unfilled))}:"
            " fill them in, or write the model with `llmserve package`"
        )
    try:
        return text_format.Parse(text, ModelConfig())
    except text_format.ParseError as error:
        where = f"line {error.GetLine()}: " if error.GetLine() else ""
        reason = re.sub(r"^\d+:\d+ : ", "", str(error))
        raise RepositoryError(f"{path.name}, {where}{reason}") from error


def read_plain_utf8(path: Path, errors: str = "strict") -> str:
    """Returns a file's text. Like Triton and the stock backends, it takes only plain UTF-8."""
    try:
        content = path.read_bytes()
        if content.startswith(_BYTE_ORDER_MARKS):
            raise RepositoryError(
                f"{path.name} starts with a byte order mark (BOM), as Windows editors write:"
                " save it as UTF-8 without one"
            )
        return content.decode(errors=errors)
    except OSError as error:
        raise RepositoryError(f"cannot read {path.name}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise RepositoryError(f"{path.name} is not UTF-8 text: save it as UTF-8") from error


def read_mapping(path: Path) -> dict[str, Any]:
    """Returns a file's JSON or YAML object. A bad file gives {}, and the doctor reports it."""
    with contextlib.suppress(OSError, ValueError, RecursionError, yaml.YAMLError):
        content = (yaml.safe_load if path.suffix == ".yaml" else json.loads)(path.read_bytes())
        if isinstance(content, dict):
            return content
    return {}

"""Finds and copies the files of a model's source, which is a folder or a Hugging Face id."""

import shutil
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, snapshot_download
from tokenizers import Tokenizer

from llmserve.errors import RepositoryError
from llmserve.repository.reader import read_mapping

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py"]


def resolve_source(given: str, revision: str | None = None) -> str:
    """Returns a folder's absolute path or an existing Hugging Face id, or raises an error."""
    refuse_cloud(given)
    folder = Path(given).expanduser()
    if folder.is_dir():
        if not (folder / "config.json").is_file():
            raise RepositoryError(
                f"{given} has no config.json: give a Hugging Face model's folder,"
                " or use --model-repository for a Triton repository"
            )
        return str(folder.resolve())
    try:
        hf_hub_download(given, "config.json", revision=revision)
    except errors.RevisionNotFoundError as error:
        raise RepositoryError(f"'{given}' has no revision '{revision}'") from error
    except errors.HFValidationError as error:
        raise RepositoryError(
            f"'{given}' is neither a folder nor a Hugging Face id such as owner/name"
        ) from error
    except errors.GatedRepoError as error:
        raise RepositoryError(
            f"'{given}' is gated: accept its terms on Hugging Face, and set HF_TOKEN"
        ) from error
    except Exception as error:  # The hub lets its HTTP library's errors through too.
        at = f" at revision '{revision}'" if revision else ""
        raise RepositoryError(
            f"cannot find the model '{given}'{at} as a folder or on Hugging Face:"
            " check its spelling and the network, and set HF_TOKEN if it is private"
        ) from error
    return given


def is_in_object_store(source: str) -> bool:
    """Returns whether this is a model that only vLLM can read, with its Run:ai streamer."""
    return source.startswith(("s3://", "gs://", "az://"))


def refuse_cloud(given: str) -> None:
    scheme, is_url, _ = given.partition("://")
    if is_url:
        raise RepositoryError(
            f"{scheme}:// is not supported: copy or mount it as a folder, or run Triton on it"
            " and use --triton-url"
        )


def file_of(source: str, name: str, revision: str | None = None) -> Path | None:
    if Path(source).is_dir():
        return Path(source, name) if Path(source, name).is_file() else None
    try:
        return Path(hf_hub_download(source, name, revision=revision))
    except (OSError, errors.EntryNotFoundError, errors.HFValidationError):
        return None


def json_of(source: str, name: str, revision: str | None = None) -> dict[str, Any]:
    """Returns the object in one of a model's JSON files, or {} if there is none."""
    return read_mapping(path) if (path := file_of(source, name, revision)) else {}


def absolute_source(given: str) -> str:
    """Returns a folder's absolute path. Anything else may be a hub id, and is left unchanged."""
    folder = Path(given).expanduser()
    return str(folder.resolve()) if folder.is_dir() else given


def read_tokenizer(path: Path) -> Tokenizer:
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise RepositoryError(
            f"cannot read {path} ({error}): is it a Git LFS pointer, or has it a byte order mark?"
        ) from error


def copy_source(source: str, revision: str | None, target: Path, repository: Path) -> None:
    """Copies a folder, following its links, or downloads a model with one format of weights."""

    def skipped(folder: str, names: list[str]) -> list[str]:
        hidden = [name for name in names if name.startswith((".", "__pycache__"))]
        return hidden + [name for name in names if Path(folder, name) == repository]

    if Path(source).is_dir():
        shutil.copytree(source, target, ignore=skipped, dirs_exist_ok=True)
        return
    for weights in ("*.safetensors", "*model*.bin"):
        try:
            snapshot_download(
                source, revision=revision, local_dir=target, allow_patterns=[*_SMALL_FILES, weights]
            )
        except Exception as error:
            reason = " ".join(str(error).split())
            raise RepositoryError(f"cannot download '{source}': {reason}") from error
        shutil.rmtree(target / ".cache", ignore_errors=True)
        if any(target.glob(weights)):
            return
    raise RepositoryError(f"'{source}' has no weights in safetensors or PyTorch's format")

"""Takes a private copy of an adapter's files."""

import hashlib
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download

from llmserve.worker.spec import LoadError

# PEFT's other format is a pickle, which a running server should not be asked to open.
_FILES = ("adapter_config.json", "adapter_model.safetensors")


def copy_adapter(source: str, version_folder: Path, target: Path) -> str:
    """Copies an adapter from a folder or Hugging Face, and returns the SHA-256 of its files.

    vLLM reads the files again after an eviction, and dies if they have gone by then.
    """
    folder, digest = _find(source, version_folder), hashlib.sha256()
    target.mkdir(parents=True, exist_ok=True)
    for name in _FILES:
        if not (folder / name).is_file():
            raise LoadError(f"'{source}' has no {name}")
        with shutil.copyfile(folder / name, target / name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _find(source: str, version_folder: Path) -> Path:
    for folder in (version_folder / source, Path(source).expanduser()):
        if folder.is_dir():
            return folder
    try:
        return Path(snapshot_download(source, allow_patterns=list(_FILES)))
    except Exception as error:  # The hub lets its HTTP library's errors through too.
        reason = f"'{source}' is neither a folder on the engine's machine nor on Hugging Face"
        raise LoadError(reason) from error

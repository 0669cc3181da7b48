"""Checking what a user named as a model, before anything slow has started."""

from pathlib import Path

from huggingface_hub import errors, hf_hub_download

from llmserve.repository.errors import RepositoryError


def resolve_source(given: str, revision: str | None = None) -> str:
    """A folder's absolute path, or a Hugging Face id that exists."""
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
    except errors.HFValidationError as error:
        raise RepositoryError(
            f"'{given}' is neither a folder nor a Hugging Face id such as owner/name"
        ) from error
    except errors.GatedRepoError as error:
        raise RepositoryError(
            f"'{given}' is gated: accept its terms on Hugging Face, and set HF_TOKEN"
        ) from error
    except Exception as error:  # The hub lets its HTTP library's errors through too.
        raise RepositoryError(
            f"cannot find the model '{given}' as a folder or on Hugging Face:"
            " check its spelling and the network, and set HF_TOKEN if it is private"
        ) from error
    return given

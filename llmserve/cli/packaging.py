"""The repository that `serve` gives Triton: the user's own, or one written for their MODELs."""

from pathlib import Path

from llmserve.cli.errors import UsageError
from llmserve.cli.settings import Settings
from llmserve.repository.source import resolve_source
from llmserve.repository.writer import folder_name, write_model


def prepare_repository(settings: Settings, scratch: Path) -> Path:
    if settings.model_repository:
        return _checked(settings.model_repository)
    repository = scratch / "models"
    revision = settings.engine_args.get("revision")
    for given, name in zip(
        settings.models, settings.served_model_name or settings.models, strict=True
    ):
        source = resolve_source(given, None if revision is None else str(revision))
        folder = repository / folder_name(name)
        if folder.exists():
            raise UsageError(f"two models would be called '{name}': use --served-model-name")
        arguments = {"model": source, "served_model_name": name, **settings.engine_args}
        write_model(folder, arguments, settings.engine, settings.engine_python)
    return repository


def _checked(repository: Path) -> Path:
    if not repository.is_dir():
        raise UsageError(f"the model repository {repository} is not a folder")
    if (repository / "config.pbtxt").exists():
        raise UsageError(f"{repository} is one model: give the folder that holds it")
    return repository.resolve()

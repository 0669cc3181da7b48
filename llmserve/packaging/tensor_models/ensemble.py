"""Makes an ensemble's recipe from the YAML file that lists its steps."""

from pathlib import Path

from pydantic import ValidationError
from tritonclient.grpc.model_config_pb2 import ModelConfig

from llmserve.errors import RepositoryError
from llmserve.packaging.options import PackageOptions
from llmserve.packaging.tensor_models.pipeline import Pipeline, Step, join
from llmserve.packaging.writer import Contents, Recipe
from llmserve.repository.layout import CONFIG
from llmserve.repository.reader import StoredModel, stored_versions
from llmserve.repository.yaml_file import read_yaml


def ensemble_recipe(options: PackageOptions) -> Recipe:
    options.allow_only("an ensemble")
    pipeline = _read(Path(options.source).expanduser())
    if any(step.model == options.name for step in pipeline.steps):
        raise RepositoryError(
            f"'{options.name}' cannot be a step of itself: give it another --name"
        )
    models = [_model_of(step, options.repository) for step in pipeline.steps]
    config = join(pipeline, models, options.max_batch_size)
    return Recipe((), lambda *_: Contents(config))


def _read(path: Path) -> Pipeline:
    try:
        return Pipeline.model_validate(read_yaml(path, as_text=True))
    except ValidationError as error:
        # A misspelt key is also a missing one, and the unknown key says more.
        first = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        place = (str(step + 1) if isinstance(step, int) else step for step in first["loc"])
        reason = {
            "extra_forbidden": "there is no such key",
            "model_type": "it must hold keys and their values",
        }.get(first["type"], first["msg"].lower())
        raise RepositoryError(f"{', '.join([str(path), *place])}: {reason}") from error


def _model_of(step: Step, repository: Path) -> ModelConfig:
    versions = stored_versions(repository, step.model) if repository.is_dir() else {}
    if not versions:
        raise RepositoryError(f"{repository} has no model '{step.model}': package it first")
    if not (folder := versions.get(max(versions) if step.version is None else step.version)):
        raise RepositoryError(f"'{step.model}' has no version {step.version}")
    model = StoredModel.read(folder)
    config = model.config
    if step.version is not None and step.version not in model.served_versions:
        raise RepositoryError(f"the version policy of '{step.model}' does not load {step.version}")
    if model.has_model_json or config.model_transaction_policy.decoupled:
        raise RepositoryError(f"'{step.model}' streams its replies, so it cannot be a step")
    if not (config.input and config.output):
        raise RepositoryError(f"'{step.model}' must declare its tensors in {CONFIG} to be a step")
    config.name = model.name
    return config

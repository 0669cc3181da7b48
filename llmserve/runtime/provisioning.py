"""Installs the Python packages that models need on the bundled Triton."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from llmserve.repository.errors import RepositoryError
from llmserve.repository.reader import StoredModel, model_folders, versions_in
from llmserve.repository.rollout import LoadPlan
from llmserve.triton.errors import TritonError
from llmserve.triton.installation import install_packages
from llmserve.triton.stub_startup import REQUIREMENTS
from llmserve.worker.staging import RUNNERS


def install_requirements(environment: Path, repository: Path, plan: LoadPlan) -> dict[str, str]:
    """Installs the packages of the plan's models. Maps each model that failed to the reason."""
    errors = {}
    for name, versions in plan.items():
        try:
            for requirements in _requirements(repository / name, versions, set()):
                install_packages(environment, requirements, name)
        except TritonError as error:
            errors[name] = str(error)
    return errors


def install_all_requirements(environment: Path, repository: Path) -> dict[str, str]:
    plan: LoadPlan = {folder.name: versions_in(folder) for folder in model_folders(repository)}
    return install_requirements(environment, repository, plan)


def _requirements(folder: Path, versions: list[int] | None, seen: set[Path]) -> Iterator[bytes]:
    """Yields the text of a model's requirements files, and of an ensemble's steps."""
    with contextlib.suppress(OSError, RepositoryError):  # The doctor's checks say what is wrong.
        model = StoredModel.read(folder).with_versions(versions)
        if runner := RUNNERS.get(model.backend):
            yield runner.requirements.encode()
        elif model.backend == "python":
            files = (version / REQUIREMENTS for version in model.served_folders)
            yield from (file.read_bytes() for file in files if file.is_file())
        steps = {folder.parent / step.model_name for step in model.config.ensemble_scheduling.step}
        for step in sorted(steps - seen):
            yield from _requirements(step, None, seen | {folder})

"""Checks models before Triton loads them, and installs the packages that they need."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from llmserve.doctor.examination import examine_models
from llmserve.doctor.machine import Machine
from llmserve.errors import RepositoryError
from llmserve.logs import log
from llmserve.repository.engine import world_size
from llmserve.repository.profiles import Profiles
from llmserve.repository.reader import StoredModel, model_folders, versions_in
from llmserve.repository.rollout import LoadPlan
from llmserve.triton.errors import TritonError
from llmserve.triton.installation import install_packages
from llmserve.triton.stub_startup import REQUIREMENTS
from llmserve.worker.staging import RUNNERS


@dataclass(frozen=True)
class Preflight:
    repository: Path
    machine: Machine
    default_parameters: Mapping[str, str]
    profiles: Profiles | None
    private_python: Path | None = None
    can_add_ranks: bool = True

    def load_errors(self, plan: LoadPlan) -> dict[str, str]:
        """Maps each model that cannot load to the reason, and logs the warnings."""
        errors: dict[str, str] = {}
        folders = [self.repository / name for name in plan]
        for folder in folders:
            if not self.can_add_ranks and (world_size(folder) or 1) > 1:
                errors[folder.name] = "it spans GPUs: restart with --model-control-mode explicit"
        defaults = self.default_parameters
        for finding in examine_models(folders, self.machine, defaults, self.profiles, plan=plan):
            if finding.is_error and finding.model:
                errors.setdefault(finding.model, finding.message)
            else:
                log.warning("warning: %s", finding)
        if self.private_python:
            loadable = {name: versions for name, versions in plan.items() if name not in errors}
            errors |= install_requirements(self.private_python, self.repository, loadable)
        return errors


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

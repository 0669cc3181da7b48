"""Checks models before Triton loads them, and installs the packages that they need."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from llmserve.doctor.examination import examine_models
from llmserve.doctor.machine import Machine
from llmserve.repository.engine import world_size
from llmserve.repository.profiles import Profiles
from llmserve.repository.rollout import LoadPlan
from llmserve.runtime.provisioning import install_requirements

log = logging.getLogger("llmserve")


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

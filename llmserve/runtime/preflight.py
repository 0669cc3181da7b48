"""Running the doctor's checks: all of them for `doctor`, and the quick ones before a load."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from llmserve.doctor.examination import examine_models
from llmserve.doctor.machine import Machine
from llmserve.repository.engine import world_size
from llmserve.repository.profiles import Profiles
from llmserve.repository.rollout import LoadPlan
from llmserve.runtime.provisioning import provide

log = logging.getLogger("llmserve")


@dataclass(frozen=True)
class Preflight:
    repository: Path
    machine: Machine
    default_parameters: Mapping[str, str]
    profiles: Profiles | None
    private_python: Path | None = None
    can_add_ranks: bool = True

    def faults(self, plan: LoadPlan) -> dict[str, str]:
        """Why each model that cannot load cannot. Logs lesser findings, and installs packages."""
        faults: dict[str, str] = {}
        folders = [self.repository / name for name in plan]
        for folder in folders:
            if not self.can_add_ranks and (world_size(folder) or 1) > 1:
                faults[folder.name] = "it spans GPUs: restart with --model-control-mode explicit"
        for finding in examine_models(
            folders, self.machine, self.default_parameters, self.profiles, versions=plan
        ):
            if finding.is_fault and finding.model:
                faults.setdefault(finding.model, finding.message)
            else:
                log.warning("warning: %s", finding)
        if self.private_python:
            sound = {name: versions for name, versions in plan.items() if name not in faults}
            faults |= provide(self.private_python, self.repository, sound)
        return faults

"""Running the doctor's checks: all of them for `doctor`, and the quick ones before a load."""

import contextlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from llmserve.doctor.examination import examine_leftovers, examine_machine, examine_models
from llmserve.doctor.findings import Finding, warning
from llmserve.doctor.machine import Machine, Package
from llmserve.errors import UsageError
from llmserve.repository.engine import BuiltEngine
from llmserve.repository.errors import RepositoryError
from llmserve.repository.layout import CONFIG, newest_of_each_family
from llmserve.repository.profile import Profile
from llmserve.repository.profiles import Profiles
from llmserve.repository.reader import StoredModel, model_folders
from llmserve.repository.releases import RELEASES
from llmserve.repository.rollout import LoadPlan
from llmserve.repository.source import refuse_cloud
from llmserve.runtime.provisioning import provide
from llmserve.triton.installation import find
from llmserve.triton.tensors import parameters_of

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
        profile_of = self.profiles.of_stored if self.profiles else None
        for folder in folders:
            if not self.can_add_ranks and (world_size(folder) or 1) > 1:
                faults[folder.name] = "it spans GPUs: restart with --model-control-mode explicit"
        parameters = self.default_parameters
        for finding in examine_models(folders, self.machine, parameters, profile_of, versions=plan):
            if finding.is_fault and finding.model:
                faults.setdefault(finding.model, finding.message)
            else:
                log.warning("warning: %s", finding)
        if self.private_python:
            sound = {name: versions for name, versions in plan.items() if name not in faults}
            faults |= provide(self.private_python, self.repository, sound)
        return faults


def examine(
    repository: str | None,
    release: str | None,
    vllm: str | None,
    tensorrt_llm: str | None,
    gpus: int | None,
    tokenizer: str | None,
    chat_template: Path | None,
) -> tuple[str, list[Finding]]:
    """What was looked at, and what was found."""
    machine = Machine.detect(find()).but(release, vllm, tensorrt_llm, gpus)
    findings = examine_machine(machine)
    if release and release not in RELEASES:
        findings.append(warning(f"Triton {release} is not in the table of releases"))
    if (vllm or tensorrt_llm) and not machine.triton_release:
        findings.append(warning("To check a version against a Triton, add --triton-release"))
    summary = _summary(machine)
    if repository:
        refuse_cloud(repository)
        folder = checked_repository(Path(repository).expanduser())
        names = current_models(folder)
        stated = Profile(tokenizer=tokenizer, chat_template=chat_template)
        profile_of = Profiles(stated, repository=folder).of_stored
        folders = [folder / name for name in names]
        found = examine_models(folders, machine, profile_of=profile_of, ask_hub=True)
        findings += [each for each in found if each._replace(model=None) not in findings]
        findings += examine_leftovers(folder)
        findings += [] if names else [Finding(f"{repository} holds no model")]
        summary += f"\nModels: {', '.join(names) or 'none'}"
    return summary, findings


def checked_repository(repository: Path) -> Path:
    if not repository.is_dir():
        raise UsageError(f"the model repository {repository} is not a folder")
    if (repository / CONFIG).exists():
        raise UsageError(f"{repository} is one model: give the folder that holds it")
    return repository.resolve()


def current_models(repository: Path) -> list[str]:
    return newest_of_each_family(folder.name for folder in model_folders(repository))


def world_size(folder: Path) -> int | None:
    """Of a TensorRT-LLM engine."""
    with contextlib.suppress(RepositoryError, KeyError):
        if (model := StoredModel.read(folder)).is_engine:
            return BuiltEngine.read(Path(parameters_of(model.config)["gpt_model_path"])).world_size
    return None


def _summary(machine: Machine) -> str:
    shipped = RELEASES.get(machine.triton_release or "")

    def version(package: Package | None, in_image: str | None) -> str:
        return package.version if package else f"{in_image}, as shipped" if in_image else "none"

    triton = machine.triton_release or ("on this machine" if find() else "the bundled one")
    return (
        f"Triton: {triton}\n"
        f"vLLM of the stock backend: {version(machine.vllm, shipped and shipped.vllm)}\n"
        f"TensorRT-LLM: {version(machine.tensorrt_llm, shipped and shipped.tensorrt_llm)}\n"
        f"GPUs: {machine.gpus}"
    )

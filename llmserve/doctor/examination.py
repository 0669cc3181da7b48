"""Runs the checks of a machine and a repository, and gathers their findings."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from llmserve.doctor.compatibility import check_tensorrt_llm_backend, check_vllm_backend
from llmserve.doctor.findings import Finding, warning
from llmserve.doctor.folders import check_folder
from llmserve.doctor.formats import check_formats
from llmserve.doctor.gpus import Reservation, check_gpu_memory
from llmserve.doctor.machine import Machine, Overrides, Package
from llmserve.doctor.model_json import check_model_json
from llmserve.doctor.tensorrt_llm import check_engine, check_llm_api
from llmserve.doctor.tokenizers import check_tokenizer
from llmserve.errors import RepositoryError
from llmserve.repository import reader
from llmserve.repository.layout import STAGING_PREFIX
from llmserve.repository.profile import Profile
from llmserve.repository.profiles import Profiles
from llmserve.repository.reader import StoredModel
from llmserve.repository.source import refuse_cloud
from llmserve.triton.installation import find


def examine(
    repository: str | None, defaults: Profile, given: Overrides
) -> tuple[str, list[Finding]]:
    """Runs every check for `llmserve doctor`. Returns what was checked, and the findings."""
    machine = Machine.detect(find()).with_overrides(given)
    findings = [*check_vllm_backend(machine), *check_tensorrt_llm_backend(machine)]
    if given.release and not machine.shipped:
        findings.append(warning(f"Triton {given.release} is not in llmserve's table of releases"))
    if (given.vllm or given.tensorrt_llm) and not machine.triton_release:
        findings.append(warning("To check a version against a Triton, add --triton-release"))
    if not repository:
        return _summary(machine), findings

    refuse_cloud(repository)
    root = reader.checked_repository(Path(repository).expanduser())
    names, profiles = reader.current_models(root), Profiles(defaults, repository=root)
    folders = [root / name for name in names]
    found = examine_models(folders, machine, {}, profiles, ask_hub=True, predict_engines=True)
    findings += [finding for finding in found if finding._replace(model=None) not in findings]
    findings += examine_leftovers(root)
    if not names:
        findings.append(Finding(f"{repository} holds no model"))
    return f"{_summary(machine)}\nModels: {', '.join(names) or 'none'}", findings


def _summary(machine: Machine) -> str:
    def version(package: Package | None, in_image: str | None) -> str:
        return package.version if package else f"{in_image}, as shipped" if in_image else "none"

    shipped = machine.shipped
    triton = machine.triton_release or ("on this machine" if find() else "the bundled one")
    return (
        f"Triton: {triton}\n"
        f"vLLM of the stock backend: {version(machine.vllm, shipped and shipped.vllm)}\n"
        f"TensorRT-LLM: {version(machine.tensorrt_llm, shipped and shipped.tensorrt_llm)}\n"
        f"GPUs: {machine.gpus}"
    )


def examine_leftovers(repository: Path) -> Iterator[Finding]:
    """Warns of folders that llmserve skips, but that a Triton started directly would load."""
    folders, in_use = reader.model_folders(repository), set(reader.current_models(repository))
    for folder in folders:
        with contextlib.suppress(RepositoryError):  # `examine_models` reports a bad config.
            steps = StoredModel.read(folder).config.ensemble_scheduling.step
            in_use.update(step.model_name for step in steps)
    for name in sorted({folder.name for folder in folders} - in_use):
        yield warning(f"{name} is superseded: remove it before running Triton without llmserve")
    for folder in repository.glob(f"{STAGING_PREFIX}*"):
        yield warning(f"{folder.name} is an unfinished package: remove it, unless one is running")


def examine_models(
    folders: Iterable[Path],
    machine: Machine,
    default_parameters: Mapping[str, str] = {},
    profiles: Profiles | None = None,
    *,
    ask_hub: bool = False,
    predict_engines: bool = False,
    plan: Mapping[str, Sequence[int] | None] = {},
) -> list[Finding]:
    """Checks the models in `folders`. With `profiles`, it checks names and tokenizers too.

    `predict_engines` adds what an engine itself refuses as soon as it starts. A server leaves that
    to the engine, so that Triton lists the model as unavailable for remote frontends.
    """
    findings: list[Finding] = []
    reservations: list[Reservation] = []
    models_by_name: dict[str, list[str]] = defaultdict(list)
    for folder in folders:
        own: list[Finding] = []
        try:
            model = StoredModel.read(folder).with_versions(plan.get(folder.name))
            for result in _check(model, machine, default_parameters, predict_engines):
                if isinstance(result, Reservation):
                    reservations.append(result)
                else:
                    own.append(result)
            if profiles and not any(finding.is_error for finding in own):
                profile = profiles.of_stored(model)
                for name in profile.names:
                    models_by_name[name].append(folder.name)
                if model.is_trtllm_engine or model.has_model_json or _is_llm_api(model):
                    own += (problems := list(check_tokenizer(profile, ask_hub=ask_hub)))
                    if ask_hub and not problems:
                        own += check_formats(profile)
        except RepositoryError as error:
            own.append(Finding(str(error)))
        findings += [finding._replace(model=folder.name) for finding in own]
    for name, models in models_by_name.items():
        if len(models) > 1:
            findings.append(Finding(f"{' and '.join(models)} are both served as '{name}'"))
    return list(dict.fromkeys([*findings, *check_gpu_memory(reservations)]))


def _is_llm_api(model: StoredModel) -> bool:
    return any(tensor.name == "sampling_param_max_tokens" for tensor in model.config.input)


def _check(
    model: StoredModel,
    machine: Machine,
    default_parameters: Mapping[str, str],
    predict_engines: bool,
) -> Iterator[Finding | Reservation]:
    parameters = {**default_parameters, **model.parameters}
    yield from check_folder(model, machine)
    for folder in model.served_folders:
        if model.has_model_json:
            yield from check_model_json(model, folder, machine, parameters, predict_engines)
        elif _is_llm_api(model):
            yield from check_llm_api(model.name, folder, machine)
    if model.is_trtllm_engine and "gpt_model_path" in parameters:
        yield from check_engine(model.name, parameters, machine)

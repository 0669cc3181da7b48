"""All the checks of a machine and a repository."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from llmserve.doctor.drift import tensorrt_llm_drift, vllm_drift
from llmserve.doctor.findings import Finding
from llmserve.doctor.gpus import Claim, overbooked
from llmserve.doctor.machine import Machine
from llmserve.doctor.models import ModelChecks
from llmserve.doctor.tokenizers import check_tokenizer
from llmserve.repository.errors import RepositoryError
from llmserve.repository.profile import Profile
from llmserve.repository.reader import StoredModel


def examine_machine(machine: Machine) -> list[Finding]:
    return [*vllm_drift(machine), *tensorrt_llm_drift(machine)]


def examine_models(
    folders: Iterable[Path],
    machine: Machine,
    default_parameters: Mapping[str, str] = {},
    profile_of: Callable[[StoredModel], Profile] | None = None,
    *,
    ask_hub: bool = False,
) -> list[Finding]:
    """Without `profile_of`, tokenizers are some other machine's concern."""

    def results(folder: Path) -> Iterator[Finding | Claim]:
        model = StoredModel.read(folder)
        checks = ModelChecks(model, machine, default_parameters)
        own = list(checks.run())
        yield from own
        if checks.is_stock_vllm:
            yield from vllm_drift(machine)
        is_sound = not any(isinstance(each, Finding) and each.is_fault for each in own)
        if profile_of and is_sound:
            profile = profile_of(model)
            if profile.tokenizer or checks.is_tensorrt_engine:
                yield from check_tokenizer(profile, ask_hub=ask_hub)

    findings, claims = [], []
    for folder in folders:
        try:
            found = list(results(folder))
        except RepositoryError as error:
            found = [Finding(str(error))]
        findings += [f._replace(model=folder.name) for f in found if isinstance(f, Finding)]
        claims += [claim for claim in found if isinstance(claim, Claim)]
    return list(dict.fromkeys([*findings, *overbooked(claims)]))

"""Checks the folder and the config.pbtxt of a model on any backend."""

from collections.abc import Iterator

from llmserve.doctor.findings import Finding, warning
from llmserve.doctor.machine import Machine
from llmserve.repository.reader import PLACEHOLDER, StoredModel, versions_in
from llmserve.triton.process import is_shell_safe

_ALWAYS_AVAILABLE = ("", "llmserve", "vllm")
_IMAGES = {"tensorflow": "25.02-py3, the last to have it", "tensorrtllm": "YY.MM-trtllm-python-py3"}


def check_folder(model: StoredModel, machine: Machine) -> Iterator[Finding]:
    backend = model.backend
    if not is_shell_safe(model.name):
        yield Finding("rename its folder, using only letters, digits, '.', '_' and '-'")
    if model.config.name not in ("", model.name):
        yield Finding(f"config.pbtxt calls it '{model.config.name}': name it as its folder is")
    if not versions_in(model.folder):
        yield Finding("it has no version to load: add a folder called 1, even an empty one")
    elif not model.served_folders:
        yield Finding("it has no version to load: its version_policy names none that exists")
    yield from _placeholders(model)
    yield from _stale_steps(model)
    if machine.backends is not None and backend not in (*_ALWAYS_AVAILABLE, *machine.backends):
        image = f"NVIDIA's image tritonserver:{_IMAGES.get(backend, 'YY.MM-py3')}"
        yield warning(f"the Triton here has no '{backend}' backend: serve it in {image}")


def _stale_steps(model: StoredModel) -> Iterator[Finding]:
    for step in model.config.ensemble_scheduling.step:
        name, version = step.model_name, step.model_version
        if not (folder := model.folder.parent / name).is_dir():
            yield warning(f"its step '{name}' is not in this repository")
        elif version >= 0 and version not in StoredModel.read(folder).served_versions:
            yield warning(f"its step '{name}' no longer loads version {version}: package one again")


def _placeholders(model: StoredModel) -> Iterator[Finding]:
    """Reports unfilled placeholders in quoted values, where most only leave a default in place."""
    values = {key: value.string_value for key, value in model.config.parameters.items()}
    unfilled = sorted(key for key, value in values.items() if PLACEHOLDER.search(value))
    required = (
        ("gpt_model_path", "gpt_model_type") if model.is_trtllm_engine else ("tokenizer_dir",)
    )
    needed = [values[key] for key in unfilled if key in required]
    if needed := needed + PLACEHOLDER.findall(model.config.backend):
        yield Finding(f"config.pbtxt still has the placeholders {', '.join(needed)}: fill them in")
    elif unfilled:
        more = f" and {len(unfilled) - 3} more" if len(unfilled) > 3 else ""
        yield warning(f"placeholders leave {', '.join(unfilled[:3])}{more} at their defaults")

"""Chooses a model's engine from `config.pbtxt` and this machine, and loads it."""

import importlib
import importlib.util
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from llmserve.logs import log
from llmserve.worker.checkpoint import CheckpointOptions
from llmserve.worker.engine_table import ENGINES
from llmserve.worker.engines.base import Engine
from llmserve.worker.model_kind import unservable_reason
from llmserve.worker.spec import LoadError, ModelSpec, check_parameters


async def load_engine(parameters: Mapping[str, str], spec: ModelSpec) -> Engine:
    check_parameters(parameters)
    name, reason = parameters.get("engine", "auto"), "as configured"
    if name == "auto":
        name, reason = choose(_installed("vllm"), _vllm_unavailable_reason, _gpu_visible())
    if "://" in spec.arguments["model"] and name != "vllm":
        raise LoadError(f"only the vllm engine reads a model from a URL, not {name} ({reason})")
    entry = ENGINES[name]
    if entry.requires and not _installed(entry.requires):
        raise LoadError(f"the {name} engine needs {entry.requires}: {entry.how_to_install}")
    config, modules = (read_json(spec, file) for file in ("config.json", "modules.json"))
    if reason_against := unservable_reason(name, spec.arguments, config, bool(modules)):
        raise LoadError(reason_against)
    log.info("%s: loading on the %s engine (%s)", spec.arguments["model"], name, reason)
    module = importlib.import_module(f"llmserve.worker.engines.{entry.module}")
    engine: Engine = await module.load(spec)
    return engine


def choose(
    vllm_installed: bool, vllm_error: Callable[[], str | None], gpu_visible: bool
) -> tuple[str, str]:
    """Returns the engine that `auto` means on this machine, and the reason."""
    if not vllm_installed:
        unused = ", so the GPU will stay idle" if gpu_visible else ""
        return "transformers", f"vLLM is not installed{unused}"
    error = vllm_error()
    if error is None:
        return "vllm", "vLLM can run here"
    if gpu_visible:
        # Falling back would serve, but a hundred times slower than the operator has planned for.
        raise LoadError(
            f"a GPU is visible but vLLM cannot run ({error}): repair vLLM,"
            " or pass --engine transformers to run on the CPU"
        )
    return "transformers", f"there is no GPU, and vLLM cannot run: {error}"


def read_json(spec: ModelSpec, name: str) -> Any:
    """Returns {} for a file that cannot be read, as the engine may know other ways to the model."""
    model, revision = spec.arguments["model"], spec.arguments.get("revision")
    files = CheckpointOptions(model=model, revision=revision, served_model_name=[])
    try:
        return {} if "://" in model else files.read_json(name)
    except (OSError, ValueError):
        return {}


def _installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _vllm_unavailable_reason() -> str | None:
    """Returns the reason why vLLM cannot run here, or None if it can."""
    try:
        engine = importlib.import_module("llmserve.worker.engines.vllm")
    except Exception as error:  # A broken CUDA install can raise anything.
        return f"{type(error).__name__}: {' '.join(str(error).split())}"
    return None if engine.finds_device() else "it finds no device that it was built for"


def _gpu_visible() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/dev/kfd").exists()

"""Checks a model that a `model.json` describes."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tritonclient.grpc.model_config_pb2 import ModelInstanceGroup

from llmserve.doctor.arguments import refused_arguments, unknown_keys
from llmserve.doctor.compatibility import check_vllm_backend
from llmserve.doctor.findings import Finding, warning
from llmserve.doctor.gpus import (
    Reservation,
    check_gpu_count,
    gpus_needed,
    kv_cache_fraction,
    memory_fraction,
)
from llmserve.doctor.machine import Machine, Package, locate
from llmserve.doctor.model_kind import kind_error
from llmserve.doctor.text_config import check_own_parameters, check_scheduling
from llmserve.errors import RepositoryError
from llmserve.repository.parser_names import reasoning_parser_error
from llmserve.repository.reader import PLACEHOLDER, StoredModel, read_mapping, read_plain_utf8
from llmserve.worker.engine_table import ENGINES
from llmserve.worker.placement import Instance, is_multi_node, is_placed, visible_gpus
from llmserve.worker.spec import DuplicateKey, LoadError, ModelSpec

_DEFAULT_LORA_RANK = 16


def check_model_json(
    model: StoredModel,
    folder: Path,
    machine: Machine,
    parameters: Mapping[str, str],
    predict_engine: bool,
) -> Iterator[Finding | Reservation]:
    is_stock = model.config.backend == "vllm" and machine.has_stock_backend
    arguments = read_mapping(folder / "model.json")
    spec = None
    try:
        spec = ModelSpec.read(model.name, folder)
    except LoadError as error:
        # The stock backend accepts a repeated key, and takes its last value.
        yield Finding(str(error), is_error=not (is_stock and isinstance(error, DuplicateKey)))
    if unfilled := PLACEHOLDER.findall(json.dumps(arguments)):
        yield Finding(f"model.json still has the placeholders {', '.join(unfilled)}: fill them in")
    if model.config.backend == "vllm":
        found = _for_the_stock_backend(folder, arguments)
        yield from (finding._replace(is_error=finding.is_error and is_stock) for finding in found)
    yield from check_scheduling(model.config, machine)

    engine, vllm = _engine(model, machine, parameters)
    if is_stock:
        yield from check_vllm_backend(machine)
        yield from unknown_keys(arguments, engine, vllm)
    else:
        yield from check_own_parameters(parameters)
        if spec and predict_engine:
            reasons = (
                kind_error(engine, spec.arguments),
                reasoning_parser_error(spec.reasoning_parser),
            )
            yield from (Finding(reason) for reason in reasons if reason)
            yield from refused_arguments(spec, engine, vllm)
            if engine != "transformers" and parameters.get("engine", "auto") == "auto":
                yield from _on_the_fallback(spec, machine, vllm)
        elif spec:
            yield from unknown_keys(spec.arguments, engine, vllm)
    if engine == "vllm":
        if not (vllm or is_stock) and parameters.get("engine") == "vllm":
            yield warning("vLLM is not installed here: add the 'vllm' extra, or set engine_python")
        yield from _adapter_ranks(folder, arguments)
        if not (vllm and "cpu" in vllm.version):
            yield from _gpus(model, arguments, machine, is_stock=is_stock)
    elif engine == "tensorrt-llm":
        yield from _for_tensorrt_llm(model, arguments, machine, parameters)


def _for_tensorrt_llm(
    model: StoredModel,
    arguments: Mapping[str, Any],
    machine: Machine,
    parameters: Mapping[str, str],
) -> Iterator[Finding | Reservation]:
    if not locate(parameters.get("engine_python", sys.executable), "tensorrt_llm"):
        advice = ENGINES["tensorrt-llm"].how_to_install
        yield warning(f"the engine's Python has no TensorRT-LLM: {advice}")
    needed, share = gpus_needed(arguments), kv_cache_fraction(arguments)
    yield from check_gpu_count(needed, machine.gpus)
    for instance in _instances(model, machine):
        devices = instance.gpus(needed, machine.gpus)
        yield Reservation(model.name, devices, share, is_of_free_memory=True)


def _engine(
    model: StoredModel, machine: Machine, parameters: Mapping[str, str]
) -> tuple[str, Package | None]:
    """Returns the engine and its vLLM. The engine is `auto` if that vLLM may find no device."""
    if model.config.backend == "vllm" and machine.has_stock_backend:
        return "vllm", machine.vllm or (machine.shipped and Package(machine.shipped.vllm))
    engine = parameters.get("engine", "auto")
    if engine not in ("auto", "vllm"):
        return engine, None
    named = machine.vllm if machine.vllm and not machine.vllm.root else None
    vllm = named or locate(parameters.get("engine_python", sys.executable), "vllm")
    if "vllm" in (engine, model.config.backend) or (vllm and machine.gpus):
        return "vllm", vllm
    return ("auto" if vllm else "transformers"), vllm


def _on_the_fallback(spec: ModelSpec, machine: Machine, vllm: Package | None) -> Iterator[Finding]:
    """Checks a model that was written for vLLM, where `auto` would run it on transformers."""
    if vllm and (machine.gpus or "cpu" in vllm.version):
        return
    reason = "vLLM may find no device" if vllm else "vLLM is not installed"
    # More GPUs than there are here describe another machine, which may well have vLLM.
    is_certain = not vllm and machine.gpus <= len(visible_gpus())
    for finding in refused_arguments(spec, "transformers", None):
        yield Finding(f"{reason} here, and {finding.message}", is_certain)


def _for_the_stock_backend(folder: Path, arguments: Mapping[str, Any]) -> Iterator[Finding]:
    try:
        for path in folder.glob("*.json"):
            read_plain_utf8(path)
    except RepositoryError as error:
        yield Finding(f"for the stock backend, {error}")
    source = str(arguments.get("model", "/"))
    if not Path(source).is_absolute() and (folder / source).is_dir():
        yield Finding(f"the stock backend cannot find '{source}': use its absolute path")
    has_lora = str(arguments.get("enable_lora")).lower() == "true"
    if has_lora and not (folder / "multi_lora.json").exists():
        yield Finding("with 'enable_lora', the stock backend needs a multi_lora.json")
    if arguments.get("reasoning_parser"):
        yield warning("with 'reasoning_parser', vLLM puts off enforcing constraints: remove it")


def _adapter_ranks(folder: Path, arguments: Mapping[str, Any]) -> Iterator[Finding]:
    max_rank = arguments.get("max_lora_rank", _DEFAULT_LORA_RANK)
    for name, path in read_mapping(folder / "multi_lora.json").items():
        rank = read_mapping(folder / str(path) / "adapter_config.json").get("r")
        if Path(str(path)).is_absolute() and not Path(path).is_dir():
            yield warning(f"adapter '{name}' is at {path}, which is not a folder")
        elif isinstance(rank, int) and isinstance(max_rank, int) and rank > max_rank:
            yield Finding(f"adapter '{name}' has rank {rank}: raise max_lora_rank in model.json")


def _gpus(
    model: StoredModel, arguments: Mapping[str, Any], machine: Machine, *, is_stock: bool
) -> Iterator[Finding | Reservation]:
    needed, share = gpus_needed(arguments), memory_fraction(arguments, "gpu_memory_utilization")
    if not is_multi_node(arguments):
        yield from check_gpu_count(needed, machine.gpus)
    instances = list(_instances(model, machine))
    if is_stock and needed > 1 and any(instance.gpu is not None for instance in instances):
        yield Finding("KIND_GPU is for one GPU: use KIND_MODEL in config.pbtxt")
    for instance in instances:
        devices: Sequence[int]
        if is_stock:
            devices = range(needed) if instance.gpu is None else [instance.gpu]
        elif is_placed(arguments):
            devices = instance.gpus(needed, machine.gpus)
        else:
            devices = _device_ids(arguments) or range(needed)
        yield Reservation(model.name, devices, share)


def _device_ids(arguments: Mapping[str, Any]) -> list[int]:
    listed = arguments.get("device_ids")
    return [gpu for gpu in listed if isinstance(gpu, int)] if isinstance(listed, list) else []


def _instances(model: StoredModel, machine: Machine) -> Iterator[Instance]:
    """Yields the instances that Triton would create."""
    earlier = 0
    for group in model.config.instance_group or [ModelInstanceGroup()]:
        count = group.count or 1
        is_auto = group.kind == ModelInstanceGroup.KIND_AUTO
        if group.kind == ModelInstanceGroup.KIND_GPU or (is_auto and machine.gpus):
            gpus = group.gpus or range(machine.gpus or 1)
            yield from [Instance(gpu=gpu) for gpu in gpus] * count
        else:
            yield from map(Instance, range(earlier, earlier + count))
        earlier += count

"""The checks of a model that a `model.json` describes."""

import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tritonclient.grpc.model_config_pb2 import ModelInstanceGroup

from llmserve.doctor.arguments import unknown_keys
from llmserve.doctor.drift import vllm_drift
from llmserve.doctor.findings import Finding, warning
from llmserve.doctor.gpus import Claim, fraction, gpus_needed, too_few_gpus
from llmserve.doctor.machine import Machine, Package, locate
from llmserve.repository.errors import RepositoryError
from llmserve.repository.reader import PLACEHOLDER, StoredModel, read_plain_utf8, settings_in
from llmserve.repository.releases import RELEASES
from llmserve.worker.spec import LoadError, ModelSpec

_MULTI_NODE_KEYS = ("nnodes", "distributed_executor_backend", "data_parallel_address")
_DEFAULT_LORA_RANK = 16


def check_model_json(
    model: StoredModel, folder: Path, machine: Machine, parameters: Mapping[str, str]
) -> Iterator[Finding | Claim]:
    is_stock = model.config.backend == "vllm" and machine.has_stock_backend
    arguments = settings_in(folder / "model.json")
    try:
        ModelSpec.read(model.name, folder)
    except LoadError as error:
        # Of a key that is set twice, the stock backend takes the last.
        yield Finding(str(error), is_fault=not (is_stock and "twice" in str(error)))
    if unfilled := PLACEHOLDER.findall(json.dumps(arguments)):
        yield Finding(f"model.json still has the placeholders {', '.join(unfilled)}: fill them in")
    if model.config.backend == "vllm":
        found = _for_the_stock_backend(folder, arguments)
        yield from (finding._replace(is_fault=finding.is_fault and is_stock) for finding in found)
    if is_stock:
        yield from vllm_drift(machine)

    engine, vllm = _engine(model, machine, parameters)
    yield from unknown_keys(arguments, engine, vllm)
    if engine == "vllm":
        if not (vllm or is_stock) and parameters.get("engine") == "vllm":
            yield warning("vLLM is not installed here: add the 'vllm' extra, or set engine_python")
        yield from _adapter_ranks(folder, arguments)
        if not (vllm and "cpu" in vllm.version):
            yield from _gpus(model, arguments, machine, is_stock=is_stock)


def _engine(
    model: StoredModel, machine: Machine, parameters: Mapping[str, str]
) -> tuple[str, Package | None]:
    """It is `auto` if vLLM is installed, but may find no device."""
    if model.config.backend == "vllm" and machine.has_stock_backend:
        shipped = RELEASES.get(machine.triton_release or "")
        return "vllm", machine.vllm or (shipped and Package(shipped.vllm))
    engine = parameters.get("engine", "auto")
    if engine not in ("auto", "vllm"):
        return engine, None
    named = machine.vllm if machine.vllm and not machine.vllm.root else None
    vllm = named or locate(parameters.get("engine_python", sys.executable), "vllm")
    if "vllm" in (engine, model.config.backend) or (vllm and machine.gpus):
        return "vllm", vllm
    return ("auto" if vllm else "transformers"), vllm


def _for_the_stock_backend(folder: Path, arguments: Mapping[str, Any]) -> Iterator[Finding]:
    try:
        for path in folder.glob("*.json"):
            read_plain_utf8(path)
    except RepositoryError as error:
        yield Finding(f"for the stock backend, {error}")
    source = str(arguments.get("model", "/"))
    if not Path(source).is_absolute() and (folder / source).is_dir():
        yield Finding(
            f"the stock backend cannot find '{source}' beside model.json: use its absolute path"
        )
    if arguments.get("reasoning_parser"):
        yield warning("with 'reasoning_parser', vLLM puts off enforcing constraints: remove it")


def _adapter_ranks(folder: Path, arguments: Mapping[str, Any]) -> Iterator[Finding]:
    highest = arguments.get("max_lora_rank", _DEFAULT_LORA_RANK)
    for name, path in settings_in(folder / "multi_lora.json").items():
        rank = settings_in(folder / str(path) / "adapter_config.json").get("r")
        if Path(str(path)).is_absolute() and not Path(path).is_dir():
            yield warning(f"the adapter '{name}' is at {path}, which is not a folder")
        elif isinstance(rank, int) and isinstance(highest, int) and rank > highest:
            yield Finding(
                f"the adapter '{name}' has rank {rank}: raise max_lora_rank in model.json"
            )


def _gpus(
    model: StoredModel, arguments: Mapping[str, Any], machine: Machine, *, is_stock: bool
) -> Iterator[Finding | Claim]:
    needed, share = gpus_needed(arguments), fraction(arguments, "gpu_memory_utilization")
    if all(arguments.get(key) in (None, "mp", "uni", 1) for key in _MULTI_NODE_KEYS):
        yield from too_few_gpus(needed, machine.gpus)
    for group in model.config.instance_group or [ModelInstanceGroup(count=1)]:
        placements: list[range] = [range(needed)]
        if is_stock and group.kind == ModelInstanceGroup.KIND_GPU:
            placements = [range(gpu, gpu + 1) for gpu in group.gpus or range(machine.gpus or 1)]
            if needed > 1:
                yield Finding("KIND_GPU is for one GPU: use KIND_MODEL in config.pbtxt")
        yield from [Claim(model.name, devices, share) for devices in placements] * (
            group.count or 1
        )

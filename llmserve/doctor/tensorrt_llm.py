"""Checks TensorRT-LLM's engines and LLM API models."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from llmserve.doctor.findings import Finding, warning
from llmserve.doctor.gpus import Reservation, check_gpu_count, gpus_needed, memory_fraction
from llmserve.doctor.machine import Machine
from llmserve.repository.engine import BuiltEngine
from llmserve.repository.reader import read_mapping
from llmserve.repository.releases import (
    LAST_STABLE_WITH_ENGINES,
    USE_OWN_ENGINE,
    base_version,
    has_engines,
)

_DEFAULT_MAX_NUM_TOKENS = 8192


def check_engine(
    name: str, parameters: Mapping[str, str], machine: Machine
) -> Iterator[Finding | Reservation]:
    folder = Path(parameters["gpt_model_path"])
    engine = BuiltEngine.read(folder)
    installed, shipped = machine.tensorrt_llm, machine.shipped
    runtime = installed.version if installed else shipped and shipped.tensorrt_llm
    if runtime and not has_engines(runtime):
        yield Finding(
            f"TensorRT-LLM {runtime} runs no engines; {LAST_STABLE_WITH_ENGINES} was the last that"
            f" did: {USE_OWN_ENGINE}"
        )
    elif runtime and base_version(runtime) != base_version(engine.version):
        yield Finding(
            f"its engine was built by TensorRT-LLM {engine.version}, and would run on {runtime}:"
            " rebuild it in the image that serves it"
        )
    needed = [folder / f"rank{rank}.engine" for rank in range(engine.world_size)]
    if "guided_decoding_backend" in parameters and "xgrammar_tokenizer_info_path" in parameters:
        needed.append(Path(parameters["xgrammar_tokenizer_info_path"]))
    for path in (path for path in needed if not path.exists()):
        yield Finding(f"{path} does not exist: if the repository has moved, package it again")

    yield from check_gpu_count(engine.world_size, machine.gpus)
    listed = parameters.get("gpu_device_ids", "").partition(";")[0].split(",")
    devices = [int(device) for device in listed if device.strip().isdecimal()]
    share = memory_fraction(parameters, "kv_cache_free_gpu_mem_fraction")
    yield Reservation(name, devices or range(engine.world_size), share, is_of_free_memory=True)


def check_llm_api(name: str, folder: Path, machine: Machine) -> Iterator[Finding | Reservation]:
    try:
        yaml.safe_load((folder / "model.yaml").read_bytes())
    except FileNotFoundError:
        yield warning("it has no model.yaml, so LLM_CONFIG_PATH must name its settings")
        return
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        yield Finding(f"cannot read model.yaml: {' '.join(str(error).split())}")
        return
    arguments = read_mapping(folder / "model.yaml")
    yield from _check_llm_arguments(arguments)
    needed, cache = gpus_needed(arguments), arguments.get("kv_cache_config")
    yield from check_gpu_count(needed, machine.gpus)
    share = memory_fraction(cache if isinstance(cache, dict) else {}, "free_gpu_memory_fraction")
    yield Reservation(name, range(needed), share, is_of_free_memory=True)


def _check_llm_arguments(arguments: Mapping[str, Any]) -> Iterator[Finding]:
    limit = arguments.get("max_num_tokens") or _DEFAULT_MAX_NUM_TOKENS
    length = arguments.get("max_seq_len")
    all_prompts_fit = isinstance(length, int) and isinstance(limit, int) and length <= limit
    if not (all_prompts_fit or arguments.get("enable_chunked_prefill")):
        yield warning(
            f"it refuses prompts above {limit} tokens: set enable_chunked_prefill in model.yaml"
        )
    match arguments.get("lora_config"):
        case {"lora_dir": [_, _, *_], **others} if not others.get("lora_target_modules"):
            yield Finding(
                "TensorRT-LLM cannot load a lora_dir that has several adapters: in model.yaml, give"
                " lora_target_modules and max_lora_rank in its place, or package the model again"
            )

"""Resolves a `model.json` into vLLM's configuration, as `vllm serve` resolves its flags."""

import dataclasses
import math
import os

from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext

from llmserve.logs import log
from llmserve.worker.placement import MULTI_NODE_KEYS, PARALLEL_SIZES, is_placed, visible_gpus
from llmserve.worker.spec import ModelSpec, with_guidance

# vLLM's default of 20 would limit the width of a beam search.
MAX_LOGPROBS = 160
# Only in this context does vLLM size its batch for the GPU. Headless ranks on other nodes use it.
USAGE_CONTEXT = UsageContext.OPENAI_API_SERVER
_SPARE_ADAPTERS_ON_CPU = 4


def engine_arguments(spec: ModelSpec) -> AsyncEngineArgs:
    """Every node of a model calls this, so a change to vLLM's arguments belongs here."""
    types = {field.name: field.type for field in dataclasses.fields(AsyncEngineArgs)}
    spec.refuse_unknown("vllm", list(types))
    arguments = AsyncEngineArgs(
        **with_guidance({"max_logprobs": MAX_LOGPROBS} | spec.with_types(types)),
        enable_lora=spec.enable_lora or bool(spec.adapters),
    )
    if arguments.enable_lora and current_platform.is_cpu():
        # In a mixed batch, its CPU kernels apply the last slot's adapter to requests that have
        # none (seen in 0.32). So that slot must stay empty.
        is_sized = not spec.arguments.keys().isdisjoint(("max_loras", "max_cpu_loras"))
        room = len(spec.adapters) + (0 if is_sized else _SPARE_ADAPTERS_ON_CPU)
        arguments.max_loras = max(arguments.max_loras, room + 1)
    return arguments


def configure(spec: ModelSpec, arguments: AsyncEngineArgs) -> VllmConfig:
    """Sets the variables that vLLM's workers will inherit, and returns the configuration."""
    set_environment(spec, arguments)
    return arguments.create_engine_config(USAGE_CONTEXT)


def set_environment(spec: ModelSpec, arguments: AsyncEngineArgs) -> None:
    # A forked worker would inherit the relay's socket, and hide this process's death from it.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    # vLLM would cut a step's outputs into slices of 128, and each would become a frame.
    os.environ.setdefault("VLLM_V1_OUTPUT_PROC_CHUNK_SIZE", "65536")
    if spec.arguments.keys().isdisjoint(MULTI_NODE_KEYS):  # Its workers can stay on loopback.
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # On ROCm, vLLM refuses to start if CUDA_VISIBLE_DEVICES differs from HIP_VISIBLE_DEVICES.
    if is_placed(spec.arguments) and not current_platform.is_rocm():
        _show_own_gpus(spec, math.prod(getattr(arguments, key) for key in PARALLEL_SIZES))


def _show_own_gpus(spec: ModelSpec, needed: int) -> None:
    visible = visible_gpus()
    own = spec.instance.gpus(needed, len(visible))
    if own.start:  # Left alone, vLLM takes the first ones.
        names = ",".join(visible[number] if visible else str(number) for number in own)
        log.info("%s: this instance has CUDA_VISIBLE_DEVICES=%s", spec.arguments["model"], names)
        os.environ["CUDA_VISIBLE_DEVICES"] = names

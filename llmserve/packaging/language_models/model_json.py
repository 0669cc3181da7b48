"""Makes the recipe for a `model.json` model, on llmserve's backend or the stock vLLM one."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInstanceGroup

from llmserve.doctor.model_kind import kind_error
from llmserve.errors import RepositoryError
from llmserve.packaging.options import PackageOptions
from llmserve.packaging.steps import CopyModel
from llmserve.packaging.writer import Contents, Recipe, set_parameters
from llmserve.repository.source import (
    absolute_source,
    file_of,
    is_in_object_store,
    json_of,
    resolve_source,
)

_WEIGHTS = "weights"
_PARALLEL_FLAGS = ("tensor_parallel_size", "pipeline_parallel_size")
_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)  # vLLM allows these from its default up.
# From this release on, the stock backend's vLLM has `structured_outputs_config`.
_GUIDANCE_SINCE = "25.11"


def model_json_recipe(options: PackageOptions) -> Recipe:
    engine, is_stock = options.kind, options.is_stock
    if options.quantize and engine == "tensorrt-llm":
        raise RepositoryError(
            "--quantize needs --build: for --backend llmserve, give a checkpoint that is already"
            " quantised"
        )
    options.allow_only(
        "the stock backend" if is_stock else f"a {engine} model",
        *("revision", "trust_remote_code", "tokenizer", "copy_weights", "adapter", "engine_arg"),
        *("context_length", "backend", *(() if is_stock else ("engine_python",))),
        *(_PARALLEL_FLAGS if engine in ("vllm", "tensorrt-llm") else ()),
    )
    if options.backend not in (None, "llmserve", "stock"):
        raise RepositoryError("--backend must be llmserve or stock")
    if is_stock and engine != "vllm":
        raise RepositoryError("--backend stock is Triton's vLLM backend: package it as vllm")
    source = _checked_source(options)
    tokenizer = options.tokenizer and absolute_source(options.tokenizer)
    if tokenizer and not file_of(tokenizer, "tokenizer_config.json"):
        raise RepositoryError(f"cannot find a tokenizer in '{options.tokenizer}'")
    adapters = {name: resolve_adapter(given) for name, given in options.adapter.items()}
    copies = {"": CopyModel(source, _WEIGHTS, options.revision)} if options.copy_weights else {}
    if options.copy_weights and options.tokenizer:
        raise RepositoryError("--copy-weights cannot copy a separate --tokenizer")
    for number, (name, adapter) in enumerate(adapters.items(), 1):
        # The stock backend takes only folders, and reads them when a request first needs one.
        if options.copy_weights or is_stock:
            copies[name] = CopyModel(adapter, f"adapter-{number}")

    def contents(_: Path, destination: Path) -> Contents:
        def path_of(name: str, original: str) -> str:
            if name not in copies:
                return original
            # Only llmserve's backend looks for a relative path beside model.json.
            return str(destination / copies[name].target) if is_stock else copies[name].target

        files = {"model.json": _json(_arguments(options, path_of("", source)))}
        if adapters:
            files["multi_lora.json"] = _json({n: path_of(n, path) for n, path in adapters.items()})
        return Contents(_config(options), files)

    return Recipe(list(copies.values()), contents)


def _checked_source(options: PackageOptions) -> str:
    if is_in_object_store(options.source):
        if options.kind not in ("auto", "vllm") or options.is_stock or options.copy_weights:
            raise RepositoryError(
                f"{options.source} can only be streamed by llmserve's vllm engine:"
                " for anything else, copy it to a folder"
            )
        return options.source
    source = resolve_source(options.source, options.revision)
    arguments = {"model": source, "revision": options.revision} | options.engine_arg
    if error := kind_error(options.kind, arguments):
        raise RepositoryError(error)
    return source


def resolve_adapter(given: str) -> str:
    source = absolute_source(given)
    if not file_of(source, "adapter_config.json"):
        raise RepositoryError(f"'{given}' is not a LoRA adapter: it has no adapter_config.json")
    return source


def highest_rank(adapters: Iterable[str]) -> int:
    configs = (json_of(absolute_source(adapter), "adapter_config.json") for adapter in adapters)
    return max((int(config.get("r", 0)) for config in configs), default=0)


def _arguments(options: PackageOptions, model: str) -> dict[str, Any]:
    rank = highest_rank(options.adapter.values())
    vllm_rank = next((allowed for allowed in _VLLM_RANKS if allowed >= rank), rank)
    use_guidance = options.is_stock and (options.triton_release or "99.12") >= _GUIDANCE_SINCE
    implied = {
        "model": model,
        "served_model_name": options.name,
        "revision": not options.copy_weights and options.revision,
        "tokenizer": options.tokenizer and absolute_source(options.tokenizer),
        "trust_remote_code": options.trust_remote_code,
        "max_model_len": options.context_length,
        "max_num_seqs": options.max_batch_size,
        "tensor_parallel_size": options.tensor_parallel_size,
        "pipeline_parallel_size": options.pipeline_parallel_size,
        "enable_lora": bool(options.adapter),
        "max_lora_rank": options.kind == "vllm" and rank > _VLLM_RANKS[0] and vllm_rank,
        # With this the stock backend reads our grammars: see docs/backends.md.
        "structured_outputs_config": use_guidance and {"backend": "guidance"},
    }
    return options.engine_arguments(implied)


def _config(options: PackageOptions) -> ModelConfig:
    config = ModelConfig(backend="vllm" if options.is_stock else "llmserve")
    # KIND_MODEL leaves the choice of devices to the engine.
    config.instance_group.add(count=1, kind=ModelInstanceGroup.KIND_MODEL)
    parameters = {"REPORT_CUSTOM_METRICS": "true"} if options.is_stock else {"engine": options.kind}
    if options.engine_python:
        parameters["engine_python"] = str(options.engine_python)
    set_parameters(config, parameters)
    return config


def _json(content: Mapping[str, Any]) -> str:
    return json.dumps(content, indent=2) + "\n"

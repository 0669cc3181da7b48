"""A model that a `model.json` describes, for llmserve's backend or the stock vLLM one."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInstanceGroup

from llmserve.packaging.options import PackageOptions
from llmserve.packaging.steps import Copy
from llmserve.packaging.writer import Contents, Recipe
from llmserve.repository.errors import RepositoryError
from llmserve.repository.reader import settings_in
from llmserve.repository.source import file_of, located, resolve_source

_WEIGHTS = "weights"
_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)  # From the default up.
# From here on the stock backend's vLLM has `structured_outputs_config`.
_FIRST_RELEASE_FOR_GRAMMARS = "25.11"


def model_json_recipe(options: PackageOptions) -> Recipe:
    engine, is_stock = options.kind, options.backend == "stock"
    options.allow_only(
        "the stock backend" if is_stock else f"a {engine} model",
        *("revision", "trust_remote_code", "tokenizer", "copy_weights", "adapter", "engine_arg"),
        *("context_length", "backend", *(() if is_stock else ("engine_python",))),
        *(("tensor_parallel_size", "pipeline_parallel_size") if engine == "vllm" else ()),
    )
    if options.backend not in (None, "llmserve", "stock"):
        raise RepositoryError("--backend must be llmserve or stock")
    if is_stock and engine != "vllm":
        raise RepositoryError("--backend stock is Triton's vLLM backend: package it as vllm")
    source = resolve_source(options.source, options.revision)
    if options.tokenizer and not file_of(located(options.tokenizer), "tokenizer_config.json"):
        raise RepositoryError(f"cannot find a tokenizer in '{options.tokenizer}'")
    adapters = {name: resolve_adapter(given) for name, given in options.adapter.items()}
    copies = {"": Copy(source, _WEIGHTS, options.revision)} if options.copy_weights else {}
    if options.copy_weights and options.tokenizer:
        raise RepositoryError("--copy-weights cannot copy a separate --tokenizer")
    for number, (name, adapter) in enumerate(adapters.items(), 1):
        # The stock backend takes only folders, and reads them when a request first needs one.
        if options.copy_weights or is_stock:
            copies[name] = Copy(adapter, f"adapter-{number}")

    def contents(_: Path, destination: Path) -> Contents:
        def place(name: str, original: str) -> str:
            if name not in copies:
                return original
            # Only llmserve's backend looks for a relative path beside model.json.
            return str(destination / copies[name].target) if is_stock else copies[name].target

        arguments = _arguments(engine, options, place("", source), is_stock=is_stock)
        files = {"model.json": _json(arguments)}
        if adapters:
            files["multi_lora.json"] = _json({n: place(n, path) for n, path in adapters.items()})
        return Contents(_config(engine, options, is_stock=is_stock), files)

    return Recipe(list(copies.values()), contents)


def resolve_adapter(given: str) -> str:
    source = located(given)
    if not file_of(source, "adapter_config.json"):
        raise RepositoryError(f"'{given}' is not a LoRA adapter: it has no adapter_config.json")
    return source


def highest_rank(adapters: Iterable[str]) -> int:
    configs = filter(None, (file_of(located(each), "adapter_config.json") for each in adapters))
    return max((int(settings_in(config).get("r", 0)) for config in configs), default=0)


def _vllm_rank(rank: int) -> int:
    return next((allowed for allowed in _VLLM_RANKS if allowed >= rank), rank)


def _arguments(
    engine: str, options: PackageOptions, model: str, *, is_stock: bool
) -> dict[str, Any]:
    rank = highest_rank(options.adapter.values())
    reads_grammars = (options.triton_release or "99.12") >= _FIRST_RELEASE_FOR_GRAMMARS
    implied = {
        "model": model,
        "served_model_name": options.name,
        "revision": not options.copy_weights and options.revision,
        "tokenizer": options.tokenizer and located(options.tokenizer),
        "trust_remote_code": options.trust_remote_code,
        "max_model_len": options.context_length,
        "max_num_seqs": options.max_batch_size,
        "tensor_parallel_size": options.tensor_parallel_size,
        "pipeline_parallel_size": options.pipeline_parallel_size,
        "enable_lora": bool(options.adapter),
        "max_lora_rank": engine == "vllm" and rank > _VLLM_RANKS[0] and _vllm_rank(rank),
        # With this the stock backend reads our grammars: see docs/backends.md.
        "structured_outputs_config": is_stock and reads_grammars and {"backend": "guidance"},
    }
    return options.engine_arguments(implied)


def _config(engine: str, options: PackageOptions, *, is_stock: bool) -> ModelConfig:
    config = ModelConfig(backend="vllm" if is_stock else "llmserve")
    # KIND_MODEL leaves the choice of devices to the engine.
    config.instance_group.add(count=1, kind=ModelInstanceGroup.KIND_MODEL)
    ours = {"engine": engine, "engine_python": options.engine_python}
    for key, value in ({"REPORT_CUSTOM_METRICS": "true"} if is_stock else ours).items():
        if value:
            config.parameters[key].string_value = str(value)
    return config


def _json(content: Mapping[str, Any]) -> str:
    return json.dumps(content, indent=2) + "\n"

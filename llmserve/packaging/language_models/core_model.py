"""Builds the config of TensorRT-LLM's core model, which llmserve calls without an ensemble."""

import json
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInstanceGroup

from llmserve.errors import RepositoryError
from llmserve.logs import log
from llmserve.packaging.language_models.toolchain import lookahead_draft_length
from llmserve.packaging.options import PackageOptions
from llmserve.packaging.writer import set_parameters
from llmserve.repository.engine import BuiltEngine
from llmserve.repository.releases import base_version
from llmserve.repository.source import file_of, json_of, read_tokenizer

_SCALARS = {
    "INT32": (
        *("input_lengths", "request_output_len", "end_id", "pad_id"),
        *("beam_width", "num_return_sequences", "runtime_top_k", "min_tokens"),
    ),
    "FP32": (
        *("temperature", "runtime_top_p", "len_penalty"),
        *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    ),
    "UINT64": ("seed", "lora_task_id"),
    "BOOL": ("streaming", "stop", "exclude_input_in_output", "return_log_probs"),
}
_RAGGED = {
    "input_ids": ("INT32", -1),
    "stop_words_list": ("INT32", 2, -1),
    "bad_words_list": ("INT32", 2, -1),
    "embedding_bias": ("FP32", -1),
    "lora_config": ("INT32", -1, -1),  # It has three columns, or four from newer converters.
    "guided_decoding_guide_type": ("STRING", 1),
    "guided_decoding_guide": ("STRING", 1),
}
_WEIGHT_TYPES = {"float16": "FP16", "bfloat16": "BF16", "float32": "FP32"}
_REQUIRED = ("input_lengths", "request_output_len")
_NAMES_BEFORE_0_20 = {"seed": "random_seed", "min_tokens": "min_length"}
_OUTPUTS = {
    "output_ids": ("INT32", -1, -1),
    "sequence_length": ("INT32", -1),
    "cum_log_probs": ("FP32", -1),
    "output_log_probs": ("FP32", -1, -1),
}


def core_config(
    engine: BuiltEngine, folder: Path, tokenizer_info: Path, options: PackageOptions
) -> ModelConfig:
    if not engine.is_paged:
        raise RepositoryError("in-flight batching needs an engine built with --kv_cache_type paged")
    if not engine.has_paged_context:
        log.warning("Built without --use_paged_context_fmha, this engine cannot reuse its cache.")
    batch = min(options.max_batch_size or engine.max_batch_size, engine.max_batch_size)
    config = ModelConfig(backend="tensorrtllm", max_batch_size=batch)
    config.model_transaction_policy.decoupled = True
    config.dynamic_batching.preferred_batch_size.append(batch)
    config.instance_group.add(count=1, kind=ModelInstanceGroup.KIND_CPU)
    _declare_tensors(config, engine)
    set_parameters(config, _parameters(engine, folder, tokenizer_info) | options.engine_arg)
    return config


def xgrammar_tokenizer_info(source: str, revision: str | None) -> str:
    """Returns the JSON about a tokenizer that the C++ runtime needs for guided decoding."""
    if not (path := file_of(source, "tokenizer.json", revision)):
        raise RepositoryError(f"cannot find a tokenizer.json in '{source}'")
    tokenizer = read_tokenizer(path)
    eos = json_of(source, "tokenizer_config.json", revision).get("eos_token")
    eos = eos.get("content") if isinstance(eos, dict) else eos
    others = json_of(source, "generation_config.json", revision).get("eos_token_id")
    stops = [tokenizer.token_to_id(str(eos)), *(others if isinstance(others, list) else [others])]
    size = 1 + max(tokenizer.get_vocab().values())
    info = {
        "encoded_vocab": [tokenizer.id_to_token(token) or "" for token in range(size)],
        "tokenizer_str": tokenizer.to_str(),
        "stop_token_ids": [token for token in dict.fromkeys(stops) if token is not None],
    }
    return json.dumps(info)


def _declare_tensors(config: ModelConfig, engine: BuiltEngine) -> None:
    renamed = _NAMES_BEFORE_0_20 if base_version(engine.version) < (0, 20) else {}
    # The engine refuses an adapter whose type is not its own.
    lora_weights = (_WEIGHT_TYPES.get(engine.dtype, "FP16"), -1, -1)
    for name, (datatype, *dims) in (_RAGGED | {"lora_weights": lora_weights}).items():
        tensor = config.input.add(name=name, data_type=f"TYPE_{datatype}", dims=dims)
        tensor.optional = tensor.allow_ragged_batch = True
    for datatype, names in _SCALARS.items():
        for name in names:
            config.input.add(
                name=renamed.get(name, name),
                data_type=f"TYPE_{datatype}",
                dims=[1],
                reshape={},
                optional=name not in _REQUIRED,
            )
    for name, (datatype, *dims) in _OUTPUTS.items():
        config.output.add(name=name, data_type=f"TYPE_{datatype}", dims=dims)


def _parameters(engine: BuiltEngine, folder: Path, tokenizer_info: Path) -> dict[str, object]:
    is_guided = not engine.speculation  # TensorRT-LLM cannot do both at once.
    parameters: dict[str, object] = {
        "gpt_model_path": str(folder),
        "gpt_model_type": "inflight_fused_batching",
        "max_beam_width": engine.max_beam_width,
        "batch_scheduler_policy": "guaranteed_no_evict",
        "kv_cache_free_gpu_mem_fraction": 0.9,
        "enable_kv_cache_reuse": engine.has_paged_context,
        "enable_chunked_context": engine.has_paged_context,
        "exclude_input_in_output": True,
        "normalize_log_probs": False,
        "FORCE_CPU_ONLY_INPUT_TENSORS": "no",
        # The backend reads these two even when they are empty.
        "guided_decoding_backend": "xgrammar" if is_guided else "",
        "xgrammar_tokenizer_info_path": str(tokenizer_info) if is_guided else "",
    }
    if engine.max_lora_rank:
        parameters["lora_cache_max_adapter_size"] = engine.max_lora_rank
    if engine.speculation:
        parameters["decoding_mode"] = engine.speculation
    if engine.speculation == "lookahead":
        size = max(n for n in range(1, 17) if lookahead_draft_length(n) <= engine.max_draft_len)
        parts = ("window", "ngram", "verification_set")
        parameters |= {f"lookahead_{part}_size": size for part in parts}
    return parameters

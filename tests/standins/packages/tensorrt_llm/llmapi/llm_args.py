from dataclasses import dataclass, field
from typing import Any


@dataclass(kw_only=True)
class LoraConfig:
    lora_target_modules: list[str]
    max_lora_rank: int = 64
    max_loras: int | None = None
    max_cpu_loras: int | None = None


@dataclass(kw_only=True)
class DecodingConfig:
    decoding_type: str
    max_draft_len: int = 1
    allow_advanced_sampling: bool = False


@dataclass(kw_only=True)
class LlmArgs:
    model: str
    tokenizer: Any = None
    revision: str | None = None
    trust_remote_code: bool = False
    dtype: str = "auto"
    backend: str = "pytorch"
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    context_parallel_size: int = 1
    max_batch_size: int = 2048
    max_num_tokens: int = 8192
    max_seq_len: int | None = None
    enable_chunked_prefill: bool = False
    enable_iter_perf_stats: bool = False
    guided_decoding_backend: str | None = None
    sampler_type: str = "auto"
    stream_interval: int = 1
    kv_cache_config: dict = field(default_factory=dict)
    cuda_graph_config: dict | None = field(default_factory=dict)
    lora_config: LoraConfig | None = None
    speculative_config: DecodingConfig | None = None

    def __post_init__(self):
        if isinstance(self.speculative_config, dict):  # Trap: only the function below reads one.
            raise ValueError("speculative_config matches none of the kinds of DecodingConfig")


def update_llm_args_with_extra_dict(llm_args, llm_args_dict):
    kinds = {"lora_config": LoraConfig, "speculative_config": DecodingConfig}
    given = llm_args_dict.items()
    return llm_args | {key: kinds[key](**value) if key in kinds else value for key, value in given}

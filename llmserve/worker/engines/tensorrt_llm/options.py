"""Declares the keys of `model.json` that the tensorrt-llm engine honours, and translates them."""

from typing import Any

from msgspec import field

from llmserve.worker.checkpoint import CheckpointOptions, Positive

# These keys mean the same in `model.json` and in the LLM API.
_PASSED_ON = (
    *("model", "revision", "trust_remote_code", "dtype", "sampler_type"),
    *("tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size"),
    *("moe_tensor_parallel_size", "moe_expert_parallel_size"),
    *("kv_cache_config", "speculative_config"),
)
# The LLM API has its own names for these, and `model.json` keeps those of the other engines.
_RENAMED = {
    "max_seq_len": "max_model_len",
    "max_batch_size": "max_num_seqs",
    "max_num_tokens": "max_num_batched_tokens",
}
# Without these, prompts would be limited to one batch, and grammars and metrics would be off.
_REQUIRED = {
    "backend": "pytorch",
    "enable_chunked_prefill": True,
    "guided_decoding_backend": "llguidance",
    "enable_iter_perf_stats": True,
}
_RESERVED = (*_REQUIRED, "lora_config", "skip_tokenizer_init", "num_postprocess_workers")


class Options(CheckpointOptions):
    dtype: str = "auto"
    trust_remote_code: bool = False
    max_num_seqs: Positive | None = None
    max_num_batched_tokens: Positive | None = None
    enforce_eager: bool = False
    override_generation_config: dict[str, Any] = field(default_factory=dict)
    tensor_parallel_size: Positive = 1
    pipeline_parallel_size: Positive = 1
    context_parallel_size: Positive = 1
    moe_tensor_parallel_size: Positive | None = None
    moe_expert_parallel_size: Positive | None = None
    kv_cache_config: dict[str, Any] | None = None
    speculative_config: dict[str, Any] | None = None
    sampler_type: str | None = None
    quantization: str | None = None
    """This is here only to be refused with the way out."""
    extra_llm_api_options: dict[str, Any] = field(default_factory=dict)
    """This holds any other arguments of `LLM`, as the YAML file of `trtllm-serve` does."""

    def __post_init__(self) -> None:
        if self.quantization:
            raise ValueError(
                "TensorRT-LLM takes 'quantization' from the checkpoint: remove it, and serve one"
                " that is already quantised, such as by NVIDIA's ModelOpt"
            )
        for key in self.extra_llm_api_options:
            if key in _RESERVED:
                raise ValueError(f"llmserve sets '{key}' itself: remove it")
            if (own := _RENAMED.get(key, key)) in self.__struct_fields__:
                raise ValueError(f"'{key}' is in 'extra_llm_api_options': set '{own}' beside it")

    @property
    def world_size(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size * self.context_parallel_size

    def llm_arguments(self) -> dict[str, Any]:
        names = {name: name for name in _PASSED_ON} | _RENAMED
        given = {name: getattr(self, own) for name, own in names.items()}
        arguments = {name: value for name, value in given.items() if value is not None}
        eager = {"cuda_graph_config": None} if self.enforce_eager else {}
        return arguments | self.extra_llm_api_options | eager | _REQUIRED

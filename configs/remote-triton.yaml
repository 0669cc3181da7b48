# Connects to a Triton that is already running. gRPC does not report a model's tokenizer or context
# length, so each model has a profile here. See docs/backends.md.
triton_url: 127.0.0.1:8001
triton_metrics_url: http://127.0.0.1:8002/metrics
profiles:
  vllm_model:
    tokenizer: meta-llama/Llama-3.1-8B-Instruct
    context_length: 8192
    aliases: [llama]
    adapters: [poet]
  tensorrt_llm: # This profile also applies to `ensemble` and `tensorrt_llm_bls`, which call it.
    tokenizer: Qwen/Qwen2.5-7B-Instruct
    context_length: 4096

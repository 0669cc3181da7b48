# A Triton that is already running. gRPC does not show its models' files, so they are described here.
triton_url: 127.0.0.1:8001
triton_metrics_url: http://127.0.0.1:8002/metrics
profiles:
  vllm_model:
    tokenizer: meta-llama/Llama-3.1-8B-Instruct
    context_length: 8192
    aliases: [llama]
    adapters: [poet]
  tensorrt_llm: # And so `ensemble` and `tensorrt_llm_bls` too.
    tokenizer: Qwen/Qwen2.5-7B-Instruct
    context_length: 4096

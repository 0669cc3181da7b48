# Serves the synthetic engine, for load tests. It has a real tokenizer but loads no weights, and
# writes one token for each request every 20 ms.
models: HuggingFaceTB/SmolLM2-135M-Instruct
served_model_name: load-test
engine: synthetic
engine_args:
  step_ms: 20

# No weights: a real tokenizer, and one token per request every 20 ms.
models: HuggingFaceTB/SmolLM2-135M-Instruct
served_model_name: load-test
engine: synthetic
engine_args:
  step_ms: 20

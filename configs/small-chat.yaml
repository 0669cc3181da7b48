# Serves one small chat model, on whichever engine this machine can run.
models: HuggingFaceTB/SmolLM2-360M-Instruct
served_model_name: smollm2
engine_args:
  max_model_len: 4096

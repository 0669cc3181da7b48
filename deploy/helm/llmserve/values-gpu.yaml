# These values run vLLM with one GPU for each replica.
triton:
  image: llmserve-vllm
  sharedMemory: 8Gi
  extraArgs: [--gpu]
  resources:
    requests: {cpu: "4", memory: 32Gi}
    limits: {nvidia.com/gpu: 1}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

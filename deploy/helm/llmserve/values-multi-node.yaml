# These values run one model on two nodes of eight GPUs. They need the LeaderWorkerSet controller.
multiNode:
  enabled: true
  nodes: 2
  model: meta-llama/Llama-3.1-405B-Instruct-FP8 # See triton.cache, which saves downloads.
  name: llama
  engineArgs: # These vLLM arguments go into the model.json that every node reads.
    tensor_parallel_size: 8
    pipeline_parallel_size: 2
    max_model_len: 32768

triton:
  image: llmserve-vllm
  startupSeconds: 7200
  sharedMemory: 32Gi
  extraArgs: [--gpu]
  resources:
    requests: {cpu: "32", memory: 256Gi}
    limits: {nvidia.com/gpu: 8}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

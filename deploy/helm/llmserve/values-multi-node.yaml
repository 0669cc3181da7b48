# One model over two nodes of eight GPUs. Needs the LeaderWorkerSet controller.
multiNode:
  enabled: true
  nodes: 2
  model: meta-llama/Llama-3.1-405B-Instruct-FP8 # Or a folder under /models, to download it once.
  name: llama
  engineArgs: # vLLM's, for the leader's model.json and the workers' flags alike.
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

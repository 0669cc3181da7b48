# An existing Secret. Its fields: api-keys; admin-keys for rollouts; metrics-key for the monitor.
keysSecret: llmserve-keys

# The model repository, which every pod mounts at /models.
models:
  existingClaim: "" # Otherwise a ReadWriteMany claim is made, and kept on uninstall.
  storageClass: ""
  size: 100Gi

# Allows `llmserve models promote`. Whoever reaches Triton's gRPC port can then make it run code.
rollouts:
  enabled: false

service:
  type: ClusterIP
  port: 9000

frontend:
  image: llmserve-frontend # Without a tag, the chart's appVersion.
  replicas: 2
  drainSeconds: 30
  preStopSeconds: 10 # For load balancers to stop sending, since SIGTERM refuses new requests.
  startupSeconds: 120
  maxUnavailable: 1 # The disruption budget.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    scaleDownSeconds: 300
    targets: # Each metric's average over the pods.
      llmserve_requests_running: 256
      llmserve_requests_queued: 1
  extraArgs: []
  env: []
  resources:
    requests: {cpu: "1", memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

triton:
  image: llmserve-cpu
  replicas: 1
  drainSeconds: 30
  preStopSeconds: 0 # Frontends retry what a draining replica refuses.
  startupSeconds: 1800 # To download and load every model.
  maxUnavailable: 1
  strategy: # With no spare GPU for the new pod, swap these numbers.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    scaleDownSeconds: 900 # A replica is slow to get back.
    targets:
      vllm:num_requests_waiting: 4
  sharedMemory: 1Gi
  extraArgs: []
  env: []
  resources:
    requests: {cpu: "2", memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Each replica becomes a LeaderWorkerSet group that serves one model. See values-multi-node.yaml.
multiNode:
  enabled: false
  nodes: 2
  model: ""
  name: ""
  engineArgs: {}

networkPolicy:
  enabled: true
  metricsFrom: # Who may read the replicas' keyless metrics.
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

imagePullSecrets: []
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

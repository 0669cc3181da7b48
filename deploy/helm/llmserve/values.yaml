# Names an existing Secret with the field api-keys. Rollouts also need admin-keys, and the
# ServiceMonitor needs metrics-key.
keysSecret: llmserve-keys

# Names an existing Secret whose field url is a valkey:// or redis:// URL, for stored responses.
# Without it, several frontends store none, because each could read only its own.
stateSecret: ""

# Names an existing Secret with the fields tls.crt, tls.key and ca.crt, as cert-manager writes them.
# Frontends and replicas then use mutual TLS, and both present this certificate.
tritonTlsSecret: ""

# Every pod mounts the model repository at /models.
models:
  existingClaim: "" # If it is empty, a ReadWriteMany claim is made, and kept on uninstall.
  storageClass: ""
  size: 100Gi

# Allows `llmserve models promote`. Whoever reaches Triton's gRPC port can then make it run code.
rollouts:
  enabled: false

service:
  type: ClusterIP
  port: 9000

frontend:
  image: llmserve-frontend # The default tag is the chart's appVersion.
  replicas: 2
  drainSeconds: 30
  preStopSeconds: 10 # Load balancers get this long to stop sending, before SIGTERM.
  startupSeconds: 120
  maxUnavailable: 1 # This sets the PodDisruptionBudget.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    scaleDownSeconds: 300
    targets: # Each target is the metric's average over the pods.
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
  startupSeconds: 1800 # A replica gets this long to download and load every model.
  maxUnavailable: 1
  strategy: # If there is no spare GPU for the new pod, swap these numbers.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    scaleDownSeconds: 900 # This is long because a replica is slow to start again.
    targets:
      vllm:num_requests_waiting: 4
  sharedMemory: 1Gi
  cache: # Keeps downloaded weights and compiled kernels for the next pod. Replicas share it.
    enabled: false # This makes a ReadWriteMany claim, which is deleted on uninstall.
    existingClaim: "" # Or name a claim of your own.
    storageClass: ""
    size: 200Gi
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
  metricsFrom: # These peers may read the replicas' metrics, which need no key.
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

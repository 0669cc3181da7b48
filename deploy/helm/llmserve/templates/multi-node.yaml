{{- if .Values.multiNode.enabled }}
{{- if .Values.rollouts.enabled }}
{{- fail "rollouts cannot work with multiNode, whose workers load one model at their start" }}
{{- end }}
{{- $own := .Values.triton }}
{{- $group := .Values.multiNode }}
{{- $model := required "multiNode.model is needed" $group.model }}
{{- $arguments := merge (dict "nnodes" $group.nodes "master_addr" "$(LWS_LEADER_ADDRESS)" "distributed_executor_backend" "mp") $group.engineArgs }}
{{- /* Otherwise vLLM guesses its address from the route to the internet. */}}
{{- $address := dict "name" "VLLM_HOST_IP" "valueFrom" (dict "fieldRef" (dict "fieldPath" "status.podIP")) }}
{{- $env := prepend $own.env $address }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {{- include "llmserve.metadata" (list $ "group") | nindent 2 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ $own.replicas }}
  {{- end }}
  startupPolicy: LeaderCreated # The leader cannot be ready without its workers.
  leaderWorkerTemplate:
    size: {{ $group.nodes }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      metadata:
        labels: {{- include "llmserve.labels" (list $ "triton") | nindent 10 }}
      spec:
        {{- include "llmserve.pod" (list $ $own) | nindent 8 }}
        # model.json holds the leader's address, so each group writes a repository of its own.
        initContainers:
          - name: package
            {{- include "llmserve.container" (list $ $own) | nindent 12 }}
              - {name: models, mountPath: /models, readOnly: true}
            env: {{ toJson $env }}
            args:
              - package
              - vllm
              - {{ quote $model }}
              - {{ printf "--name=%s" (required "multiNode.name is needed" $group.name) | quote }}
              - --model-repository=/home/llmserve/repository
              {{- range $key, $value := $arguments }}
              - {{ printf "--engine-arg=%s=%s" $key (ternary (toString $value) (toJson $value) (kindIs "string" $value)) | quote }}
              {{- end }}
        containers:
          - name: triton
            {{- include "llmserve.container" (list $ $own) | nindent 12 }}
              - {name: models, mountPath: /models, readOnly: true}
            env: {{ toJson $env }}
            {{- include "llmserve.replica" (list $ "/home/llmserve/repository") | nindent 12 }}
    workerTemplate:
      metadata:
        labels: {{- include "llmserve.labels" (list $ "worker") | nindent 10 }}
      spec:
        {{- include "llmserve.pod" (list $ $own) | nindent 8 }}
        containers:
          - name: worker
            {{- include "llmserve.container" (list $ $own) | nindent 12 }}
              - {name: models, mountPath: /models, readOnly: true}
            env: {{ toJson $env }}
            command: [vllm]
            args:
              - serve
              - {{ quote $model }}
              - --headless
              - --node-rank=$(LWS_WORKER_INDEX)
              {{- range $key, $value := $arguments }}
              {{- $flag := replace "_" "-" $key }}
              {{- if kindIs "bool" $value }}
              - --{{ ternary "" "no-" $value }}{{ $flag }}
              {{- else }}
              - {{ printf "--%s=%s" $flag (ternary (toString $value) (toJson $value) (kindIs "string" $value)) | quote }}
              {{- end }}
              {{- end }}
            # vLLM stops at SIGTERM, and the leader cannot drain without it.
            lifecycle:
              preStop:
                sleep: {seconds: {{ add $own.preStopSeconds $own.drainSeconds }}}
{{- end }}

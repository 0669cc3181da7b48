{{- if .Values.multiNode.enabled }}
{{- if .Values.rollouts.enabled }}
{{- fail "rollouts cannot work with multiNode, whose workers load one model at their start" }}
{{- end }}
{{- $own := .Values.triton }}
{{- $group := .Values.multiNode }}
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
        {{- include "llmserve.package" (list $ $env) | nindent 8 }}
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
        {{- include "llmserve.package" (list $ $env) | nindent 8 }}
        containers:
          - name: worker
            {{- include "llmserve.container" (list $ $own) | nindent 12 }}
              - {name: models, mountPath: /models, readOnly: true}
            env: {{ toJson $env }}
            args:
              - headless
              - --model-repository=/home/llmserve/repository
              - --node-rank=$(LWS_WORKER_INDEX)
            # A worker stops at SIGTERM, and the leader cannot drain without it.
            lifecycle:
              preStop:
                sleep: {seconds: {{ add $own.preStopSeconds $own.drainSeconds }}}
{{- end }}

{{/* The name is cut short enough for the suffixes that this chart and LeaderWorkerSet add. */}}
{{- define "llmserve.name" -}}
{{- ternary .Release.Name (printf "%s-llmserve" .Release.Name) (contains "llmserve" .Release.Name) | trunc 38 | trimSuffix "-" -}}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "llmserve.labels" -}}
app.kubernetes.io/name: llmserve
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "llmserve.metadata" -}}
name: {{ include "llmserve.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "llmserve.labels" . | nindent 2 }}
{{- end }}

{{/* Takes COMPONENT_VALUES, which lack `cache` after `helm upgrade --reuse-values` from 0.1. */}}
{{- define "llmserve.hasCache" -}}
{{- if or (.cache).enabled (.cache).existingClaim }}true{{ end }}
{{- end }}

{{/* Renders what all pods share, with volumes last. Takes (list $ COMPONENT_VALUES). */}}
{{- define "llmserve.pod" -}}
{{- $root := first . }}{{ $own := last . -}}
# A Service named llmserve would inject LLMSERVE_PORT=tcp://..., which is read as --port.
enableServiceLinks: false
automountServiceAccountToken: false
terminationGracePeriodSeconds: {{ add $own.preStopSeconds $own.drainSeconds 15 }}
securityContext: {{ toJson $root.Values.podSecurityContext }}
imagePullSecrets: {{ toJson $root.Values.imagePullSecrets }}
{{- range $key := list "nodeSelector" "tolerations" "affinity" }}
{{- with get $own $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
volumes:
  - name: models
    persistentVolumeClaim:
      claimName: {{ $root.Values.models.existingClaim | default (printf "%s-models" (include "llmserve.name" $root)) | quote }}
  - {name: home, emptyDir: {}}
  - {name: tmp, emptyDir: {}}
  {{- with $root.Values.tritonTlsSecret }}
  - {name: tls, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
  {{- end }}
  {{- if include "llmserve.hasCache" $own }}
  - name: cache
    persistentVolumeClaim:
      claimName: {{ $own.cache.existingClaim | default (printf "%s-cache" (include "llmserve.name" $root)) | quote }}
  {{- end }}
  {{- with $own.sharedMemory }}
  - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ quote . }}}}
  {{- end }}
{{- end }}

{{/* Renders what all containers share, with mounts last. Takes (list $ COMPONENT_VALUES). */}}
{{- define "llmserve.container" -}}
{{- $root := first . }}{{ $own := last . -}}
image: {{ ternary $own.image (printf "%s:%s" $own.image $root.Chart.AppVersion) (contains ":" (base $own.image)) | quote }}
securityContext: {{ toJson $root.Values.securityContext }}
resources: {{ toJson $own.resources }}
volumeMounts:
  - {name: home, mountPath: /home/llmserve}
  - {name: tmp, mountPath: /tmp}
  {{- if $root.Values.tritonTlsSecret }}
  - {name: tls, mountPath: /etc/llmserve/tls, readOnly: true}
  {{- end }}
  {{- if include "llmserve.hasCache" $own }}
  - {name: cache, mountPath: /home/llmserve/.cache}
  {{- end }}
  {{- if $own.sharedMemory }}
  - {name: shm, mountPath: /dev/shm}
  {{- end }}
{{- end }}

{{/* Takes (list PORT_NAME COMPONENT_VALUES). */}}
{{- define "llmserve.lifecycle" -}}
{{- $port := first . }}{{ $own := last . -}}
# A replica may open its port only once its models have loaded.
startupProbe:
  httpGet: {path: /health/live, port: {{ $port }}}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: {{ div (add $own.startupSeconds 4) 5 }}
livenessProbe:
  httpGet: {path: /health/live, port: {{ $port }}}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /health/ready, port: {{ $port }}}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 2
{{- with $own.preStopSeconds }}
lifecycle:
  preStop:
    sleep: {seconds: {{ int . }}}
{{- end }}
{{- end }}

{{/* Renders a replica's container after its mounts and variables. Takes (list $ REPOSITORY). */}}
{{- define "llmserve.replica" -}}
{{- $values := (first .).Values -}}
args:
  - triton
  - --model-repository={{ last . }}
  - --host=0.0.0.0
  - --expose-triton
  - --drain-seconds={{ int $values.triton.drainSeconds }}
  {{- if $values.tritonTlsSecret }}
  - --grpc-tls-cert=/etc/llmserve/tls/tls.crt
  - --grpc-tls-key=/etc/llmserve/tls/tls.key
  - --grpc-client-ca=/etc/llmserve/tls/ca.crt
  {{- end }}
  {{- if $values.rollouts.enabled }}
  - --model-control-mode=explicit
  - --load-model=*
  {{- end }}
  {{- range $values.triton.extraArgs }}
  - {{ quote . }}
  {{- end }}
ports:
  - {name: grpc, containerPort: 8001}
  - {name: metrics, containerPort: 8002}
{{ include "llmserve.lifecycle" (list "metrics" $values.triton) }}
{{- end }}

{{/*
Renders the init container that writes a group's model.json. That file holds the leader's address,
so it cannot be on the shared volume, and each pod writes the same one. Takes (list $ VARIABLES).
*/}}
{{- define "llmserve.package" -}}
{{- $root := first . }}{{ $group := $root.Values.multiNode }}
{{- $arguments := merge (dict "nnodes" $group.nodes "master_addr" "$(LWS_LEADER_ADDRESS)" "distributed_executor_backend" "mp") $group.engineArgs -}}
initContainers:
  - name: package
    {{- include "llmserve.container" (list $root $root.Values.triton) | nindent 4 }}
      - {name: models, mountPath: /models, readOnly: true}
    env: {{ toJson (last .) }}
    args:
      - package
      - vllm
      - {{ required "multiNode.model is needed" $group.model | quote }}
      - {{ printf "--name=%s" (required "multiNode.name is needed" $group.name) | quote }}
      - --model-repository=/home/llmserve/repository
      {{- range $key, $value := $arguments }}
      - {{ printf "--engine-arg=%s=%s" $key (ternary (toString $value) (toJson $value) (kindIs "string" $value)) | quote }}
      {{- end }}
{{- end }}

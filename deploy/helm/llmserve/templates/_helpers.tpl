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

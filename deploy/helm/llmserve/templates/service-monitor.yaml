{{- if .Values.serviceMonitor.enabled }}
{{- range $component := list "frontend" "triton" }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "llmserve.metadata" (list $ $component) | nindent 2 }}
    {{- with $.Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels: {{- include "llmserve.labels" (list $ $component) | nindent 6 }}
  endpoints:
    - path: /metrics
      interval: {{ $.Values.serviceMonitor.interval }}
      {{- if eq $component "frontend" }}
      port: http
      authorization:
        credentials: {name: {{ quote $.Values.keysSecret }}, key: metrics-key}
      {{- else }}
      port: metrics
      {{- end }}
      # These series get the same labels as when one frontend exports them all.
      relabelings:
        - {targetLabel: job, replacement: llmserve}
        {{- if eq $component "triton" }}
        - {targetLabel: replica, sourceLabels: [__meta_kubernetes_pod_name]}
        {{- end }}
{{- end }}
{{- end }}

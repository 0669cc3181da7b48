{{- if .Values.networkPolicy.enabled }}
{{- range $component := ternary (list "triton" "worker") (list "triton") .Values.multiNode.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "llmserve.metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "llmserve.labels" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- if eq $component "triton" }}
    - from:
        - podSelector:
            matchLabels: {{- include "llmserve.labels" (list $ "frontend") | nindent 14 }}
      ports: [{port: 8001}]
    {{- /* An empty `from` would admit everyone. */}}
    {{- with $.Values.networkPolicy.metricsFrom }}
    - from: {{ toJson . }}
      ports: [{port: 8002}]
    {{- end }}
    {{- end }}
    {{- if $.Values.multiNode.enabled }}
    # vLLM's ranks choose their ports as they start.
    - from:
        {{- range list "triton" "worker" }}
        - podSelector:
            matchLabels: {{- include "llmserve.labels" (list $ .) | nindent 14 }}
        {{- end }}
    {{- end }}
{{- end }}
{{- end }}

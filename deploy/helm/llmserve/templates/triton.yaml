{{- $own := .Values.triton }}
{{- if not .Values.multiNode.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "llmserve.metadata" (list $ "triton") | nindent 2 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ $own.replicas }}
  {{- end }}
  strategy: {{ toJson $own.strategy }}
  selector:
    matchLabels: {{- include "llmserve.labels" (list $ "triton") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "llmserve.labels" (list $ "triton") | nindent 8 }}
    spec:
      {{- include "llmserve.pod" (list $ $own) | nindent 6 }}
      containers:
        - name: triton
          {{- include "llmserve.container" (list $ $own) | nindent 10 }}
            - {name: models, mountPath: /models, readOnly: true}
          env: {{ toJson $own.env }}
          {{- include "llmserve.replica" (list $ "/models") | nindent 10 }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  # This name differs from the LeaderWorkerSet's, which its controller uses for its own Service.
  {{- include "llmserve.metadata" (list $ "triton") | nindent 2 }}
spec:
  clusterIP: None # Frontends resolve every replica, and route by prefix themselves.
  selector: {{- include "llmserve.labels" (list $ "triton") | nindent 4 }}
  ports:
    - {name: grpc, port: 8001, targetPort: grpc}
    - {name: metrics, port: 8002, targetPort: metrics}

{{- $own := .Values.frontend }}
{{- $name := include "llmserve.name" . }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "llmserve.metadata" (list $ "frontend") | nindent 2 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ $own.replicas }}
  {{- end }}
  strategy: {{ toJson $own.strategy }}
  selector:
    matchLabels: {{- include "llmserve.labels" (list $ "frontend") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "llmserve.labels" (list $ "frontend") | nindent 8 }}
    spec:
      {{- include "llmserve.pod" (list $ $own) | nindent 6 }}
        - name: keys
          secret:
            secretName: {{ required "keysSecret must name a Secret" .Values.keysSecret | quote }}
            defaultMode: 0440
      containers:
        - name: frontend
          {{- include "llmserve.container" (list $ $own) | nindent 10 }}
            - {name: models, mountPath: /models}
            - {name: keys, mountPath: /etc/llmserve/keys, readOnly: true}
          # With --triton-metrics-url, every frontend would export every replica's series again.
          args:
            - serve
            - --triton-url={{ $name }}-triton.{{ .Release.Namespace }}.svc:8001
            {{- if not .Values.multiNode.enabled }}
            - --model-repository=/models
            {{- end }}
            {{- if .Values.tritonTlsSecret }}
            - --triton-ca=/etc/llmserve/tls/ca.crt
            - --triton-client-cert=/etc/llmserve/tls/tls.crt
            - --triton-client-key=/etc/llmserve/tls/tls.key
            {{- end }}
            - --host=0.0.0.0
            - --drain-seconds={{ int $own.drainSeconds }}
            - --api-key-file=/etc/llmserve/keys/api-keys
            {{- if .Values.rollouts.enabled }}
            - --admin-key-file=/etc/llmserve/keys/admin-keys
            {{- end }}
            {{- if and (not .Values.stateSecret) (or $own.autoscaling.enabled (gt (int $own.replicas) 1)) }}
            - --no-store-responses
            {{- end }}
            {{- range $own.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- if or .Values.serviceMonitor.enabled .Values.stateSecret $own.env }}
          env:
            {{- with .Values.stateSecret }}
            - name: LLMSERVE_STATE_URL
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: url}
            {{- end }}
            {{- if .Values.serviceMonitor.enabled }}
            - name: LLMSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ quote .Values.keysSecret }}, key: metrics-key}
            {{- end }}
            {{- range $own.env }}
            - {{ toJson . }}
            {{- end }}
          {{- end }}
          ports:
            - {name: http, containerPort: 9000}
          {{- include "llmserve.lifecycle" (list "http" $own) | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "llmserve.labels" (list $ "frontend") | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "llmserve.labels" (list $ "frontend") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}

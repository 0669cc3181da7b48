{{- range $component := list "frontend" "triton" }}
{{- $own := get $.Values $component }}
{{- $isGroup := and (eq $component "triton") $.Values.multiNode.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "llmserve.metadata" (list $ $component) | nindent 2 }}
spec:
  maxUnavailable: {{ $own.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    {{- if $isGroup }}
    # Losing any pod restarts its whole group, so workers count too.
    matchLabels: {{- omit (include "llmserve.labels" (list $ "") | fromYaml) "app.kubernetes.io/component" | toYaml | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [triton, worker]}
    {{- else }}
    matchLabels: {{- include "llmserve.labels" (list $ $component) | nindent 6 }}
    {{- end }}
{{- with $own.autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "llmserve.metadata" (list $ $component) | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: {{ ternary "leaderworkerset.x-k8s.io/v1" "apps/v1" $isGroup }}
    kind: {{ ternary "LeaderWorkerSet" "Deployment" $isGroup }}
    name: {{ include "llmserve.name" $ }}-{{ ternary "group" $component $isGroup }}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  behavior:
    scaleDown: {stabilizationWindowSeconds: {{ .scaleDownSeconds }}}
  metrics:
    {{- range $metric, $target := .targets }}
    - type: Pods
      pods:
        metric: {name: {{ quote $metric }}}
        target: {type: AverageValue, averageValue: {{ quote $target }}}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}

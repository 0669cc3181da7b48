{{- $cache := .Values.triton.cache }}
{{- if and ($cache).enabled (not ($cache).existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "llmserve.metadata" (list $ "cache") | nindent 2 }}
spec:
  accessModes: [ReadWriteMany]
  {{- with $cache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ required "triton.cache.size is needed" $cache.size | quote }}}
{{- end }}

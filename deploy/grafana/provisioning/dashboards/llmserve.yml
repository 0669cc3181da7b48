apiVersion: 1
providers:
  - name: llmserve
    type: file
    options:
      path: /var/lib/grafana/dashboards

# Serves every model in the example repository. The path is relative to this file.
model_repository: ../model_repo
port: 9000
# Prometheus can scrape /metrics without a key, even when LLMSERVE_API_KEY is set.
public_metrics: true

# Every model in the example repository. The path is relative to this file.
model_repository: ../model_repo
port: 9000
# With a key in LLMSERVE_API_KEY, Prometheus can still scrape without one.
public_metrics: true

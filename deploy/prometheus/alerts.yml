# The thresholds suit interactive use on a GPU. `namespace` is there only on Kubernetes.
groups:
  - name: llmserve
    rules:
      - alert: LlmserveDown
        expr: up{job=~".*llmserve.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
          description: The target is down, or Prometheus has the wrong API key.

      - alert: LlmserveModelUnavailable
        expr: max by (namespace, job, model) (llmserve_model_available) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No frontend can serve {{ $labels.model }}."
          description: The log says why the model did not load, or its replicas left service.

      - alert: LlmserveHighErrorRate
        expr: |
          sum by (namespace, job, model) (rate(llmserve_requests_total{outcome="failed"}[5m]))
            / sum by (namespace, job, model) (rate(llmserve_requests_total{outcome=~"success|failed"}[5m]))
            > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of requests for {{ $labels.model }} fail."
          description: These are the server's errors. The request log has each one's code.

      - alert: LlmserveThrottling
        expr: |
          sum by (namespace, job) (rate(llmserve_requests_total{outcome="throttled"}[5m]))
            / sum by (namespace, job) (rate(llmserve_requests_total[5m]))
            > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 10% of requests are throttled."
          description: Clients are hitting a limit. The request log says which.

      - alert: LlmserveSlowFirstToken
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, job, model, le) (rate(llmserve_time_to_first_token_seconds_bucket[5m]))
          ) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p95 time to first token of {{ $labels.model }} is over 5 s."
          description: Look for a queue, or for long prompts.

      - alert: LlmserveSlowTokens
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, job, model, le) (rate(llmserve_inter_token_latency_seconds_bucket[5m]))
          ) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p95 inter-token latency of {{ $labels.model }} is over 250 ms."
          description: Batches are too large for the hardware, or requests are being preempted.

      - alert: LlmserveStructuredOutputsFailing
        expr: |
          sum by (namespace, job, model) (rate(llmserve_structured_outputs_total{outcome="failed"}[15m]))
            / sum by (namespace, job, model) (rate(llmserve_structured_outputs_total{outcome=~"verified|failed"}[15m]))
            > 0.01
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of the structured outputs of {{ $labels.model }} fail verification."
          description: A schema asks for something that the engine does not enforce.

      - alert: LlmserveFrontendQueue
        expr: sum by (namespace, job, instance) (llmserve_requests_queued) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests keep waiting at {{ $labels.instance }}."
          description: The frontend has reached --max-concurrent-requests.

      # TensorRT-LLM has no `model_name`, so Triton's name stands in.
      - alert: LlmserveEngineQueue
        expr: |
          max by (namespace, job, model_name) (
            vllm:num_requests_waiting
            or label_replace(nv_trt_llm_request_metrics{request_type="waiting"}, "model_name", "$1", "model", "(.*)")
          ) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 10 requests keep waiting in an engine of {{ $labels.model_name }}."
          description: Add replicas.

      # A full cache is harmless until requests wait, and some engines count cached prefixes.
      - alert: LlmserveKvCacheFull
        expr: |
          max by (namespace, job, model_name) (
            vllm:kv_cache_usage_perc
            or label_replace(
              nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="used"}
                / ignoring (kv_cache_block_type) nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="max"},
              "model_name", "$1", "model", "(.*)"
            )
          ) > 0.95
          and on (namespace, job, model_name) (
            vllm:num_requests_waiting > 0
            or label_replace(nv_trt_llm_request_metrics{request_type="waiting"}, "model_name", "$1", "model", "(.*)") > 0
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The KV cache of {{ $labels.model_name }} is full, and requests wait."
          description: Give the cache more memory, or add replicas.

      - alert: LlmserveMetricsSourceDown
        expr: min by (namespace, job, source, replica) (llmserve_metrics_source_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The metrics source {{ $labels.source }} cannot be read."
          description: Its panels are empty, and alerts on its series cannot fire.

# Run these with: promtool test rules alerts.test.yml
# Each alert is silent before its time, and then fires only for the unhealthy series.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: Only llmserve's targets, and not for one missed scrape
    interval: 1m
    input_series:
      - series: up{job="llmserve", instance="dead"}
        values: 0x30
      - series: up{job="llmserve", instance="blip"}
        values: 1 1 1 0 1x26
      - series: up{job="other", instance="other"}
        values: 0x30
    alert_rule_test:
      - {alertname: LlmserveDown, eval_time: 1m, exp_alerts: []}
      - alertname: LlmserveDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: llmserve, instance: dead}
            exp_annotations:
              summary: dead cannot be scraped.
              description: The target is down, or Prometheus has the wrong API key.

  - name: A model is unavailable only if no frontend has it
    interval: 1m
    input_series:
      - series: llmserve_model_available{model="gone", instance="a"}
        values: 0x30
      - series: llmserve_model_available{model="gone", instance="b"}
        values: 0x30
      - series: llmserve_model_available{model="half", instance="a"}
        values: 0x30
      - series: llmserve_model_available{model="half", instance="b"}
        values: 1x30
    alert_rule_test:
      - {alertname: LlmserveModelUnavailable, eval_time: 4m, exp_alerts: []}
      - alertname: LlmserveModelUnavailable
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, model: gone}
            exp_annotations:
              summary: No frontend can serve gone.
              description: The log says why the model did not load, or its replicas left service.

  - name: Clients' errors neither count as failures nor hide them
    interval: 1m
    input_series:
      - series: llmserve_requests_total{model="bad", outcome="success"}
        values: 0+90x30
      - series: llmserve_requests_total{model="bad", outcome="failed"}
        values: 0+10x30
      - series: llmserve_requests_total{model="bad", outcome="refused"}
        values: 0+900x30
      - series: llmserve_requests_total{model="good", outcome="success"}
        values: 0+99x30
      - series: llmserve_requests_total{model="good", outcome="failed"}
        values: 0+1x30
      - series: llmserve_requests_total{model="good", outcome="refused"}
        values: 0+900x30
    alert_rule_test:
      - {alertname: LlmserveHighErrorRate, eval_time: 5m, exp_alerts: []}
      - alertname: LlmserveHighErrorRate
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, model: bad}
            exp_annotations:
              summary: Over 5% of requests for bad fail.
              description: These are the server's errors. The request log has each one's code.

  - name: Throttling counts before the model is known
    interval: 1m
    input_series:
      - series: llmserve_requests_total{job="busy", outcome="throttled"}
        values: 0+20x30
      - series: llmserve_requests_total{job="busy", model="m", outcome="success"}
        values: 0+80x30
      - series: llmserve_requests_total{job="calm", outcome="throttled"}
        values: 0+5x30
      - series: llmserve_requests_total{job="calm", model="m", outcome="success"}
        values: 0+95x30
    alert_rule_test:
      - {alertname: LlmserveThrottling, eval_time: 10m, exp_alerts: []}
      - alertname: LlmserveThrottling
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: busy}
            exp_annotations:
              summary: Over 10% of requests are throttled.
              description: Clients are hitting a limit. The request log says which.

  - name: A tenth of first tokens are slow, against a hundredth
    interval: 1m
    input_series:
      - series: llmserve_time_to_first_token_seconds_bucket{model="slow", le="5.0"}
        values: 0+90x30
      - series: llmserve_time_to_first_token_seconds_bucket{model="slow", le="10.0"}
        values: 0+100x30
      - series: llmserve_time_to_first_token_seconds_bucket{model="slow", le="+Inf"}
        values: 0+100x30
      - series: llmserve_time_to_first_token_seconds_bucket{model="fast", le="5.0"}
        values: 0+99x30
      - series: llmserve_time_to_first_token_seconds_bucket{model="fast", le="10.0"}
        values: 0+100x30
      - series: llmserve_time_to_first_token_seconds_bucket{model="fast", le="+Inf"}
        values: 0+100x30
    alert_rule_test:
      - {alertname: LlmserveSlowFirstToken, eval_time: 10m, exp_alerts: []}
      - alertname: LlmserveSlowFirstToken
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, model: slow}
            exp_annotations:
              summary: The p95 time to first token of slow is over 5 s.
              description: Look for a queue, or for long prompts.

  - name: A tenth of tokens are slow, against a hundredth
    interval: 1m
    input_series:
      - series: llmserve_inter_token_latency_seconds_bucket{model="slow", le="0.25"}
        values: 0+90x30
      - series: llmserve_inter_token_latency_seconds_bucket{model="slow", le="0.5"}
        values: 0+100x30
      - series: llmserve_inter_token_latency_seconds_bucket{model="slow", le="+Inf"}
        values: 0+100x30
      - series: llmserve_inter_token_latency_seconds_bucket{model="fast", le="0.25"}
        values: 0+99x30
      - series: llmserve_inter_token_latency_seconds_bucket{model="fast", le="0.5"}
        values: 0+100x30
      - series: llmserve_inter_token_latency_seconds_bucket{model="fast", le="+Inf"}
        values: 0+100x30
    alert_rule_test:
      - {alertname: LlmserveSlowTokens, eval_time: 10m, exp_alerts: []}
      - alertname: LlmserveSlowTokens
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, model: slow}
            exp_annotations:
              summary: The p95 inter-token latency of slow is over 250 ms.
              description: Batches are too large for the hardware, or requests are being preempted.

  - name: A resampled output is not a failure
    interval: 1m
    input_series:
      - series: llmserve_structured_outputs_total{model="bad", outcome="verified"}
        values: 0+95x30
      - series: llmserve_structured_outputs_total{model="bad", outcome="failed"}
        values: 0+5x30
      - series: llmserve_structured_outputs_total{model="bad", outcome="resampled"}
        values: 0+900x30
      - series: llmserve_structured_outputs_total{model="good", outcome="verified"}
        values: 0+999x30
      - series: llmserve_structured_outputs_total{model="good", outcome="failed"}
        values: 0+1x30
      - series: llmserve_structured_outputs_total{model="good", outcome="resampled"}
        values: 0+500x30
    alert_rule_test:
      - {alertname: LlmserveStructuredOutputsFailing, eval_time: 15m, exp_alerts: []}
      - alertname: LlmserveStructuredOutputsFailing
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations:
              summary: Over 1% of the structured outputs of bad fail verification.
              description: A schema asks for something that the engine does not enforce.

  - name: A lasting queue in any worker, but not a burst
    interval: 1m
    input_series:
      - series: llmserve_requests_queued{instance="full", worker="0"}
        values: 0x30
      - series: llmserve_requests_queued{instance="full", worker="1"}
        values: 3x30
      - series: llmserve_requests_queued{instance="burst"}
        values: 50x5 0 50x23
    alert_rule_test:
      - {alertname: LlmserveFrontendQueue, eval_time: 9m, exp_alerts: []}
      - alertname: LlmserveFrontendQueue
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: full}
            exp_annotations:
              summary: Requests keep waiting at full.
              description: The frontend has reached --max-concurrent-requests.

  - name: Either engine's queue, which two frontends do not double
    interval: 1m
    input_series:
      - series: vllm:num_requests_waiting{model_name="long"}
        values: 11x30
      - series: vllm:num_requests_waiting{model_name="short", replica="r", instance="a"}
        values: 8x30
      - series: vllm:num_requests_waiting{model_name="short", replica="r", instance="b"}
        values: 8x30
      - series: nv_trt_llm_request_metrics{model="trt", request_type="waiting"}
        values: 11x30
      - series: nv_trt_llm_request_metrics{model="idle", request_type="max"}
        values: 64x30
    alert_rule_test:
      - {alertname: LlmserveEngineQueue, eval_time: 9m, exp_alerts: []}
      - alertname: LlmserveEngineQueue
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: long}
            exp_annotations:
              summary: Over 10 requests keep waiting in an engine of long.
              description: Add replicas.
          - exp_labels: {severity: warning, model_name: trt}
            exp_annotations:
              summary: Over 10 requests keep waiting in an engine of trt.
              description: Add replicas.

  - name: Either engine's full cache, if requests wait
    interval: 1m
    input_series:
      - series: vllm:kv_cache_usage_perc{model_name="full"}
        values: 0.99x30
      - series: vllm:num_requests_waiting{model_name="full"}
        values: 1x30
      - series: vllm:kv_cache_usage_perc{model_name="coping"}
        values: 0.99x30
      - series: vllm:num_requests_waiting{model_name="coping"}
        values: 0x30
      - series: vllm:kv_cache_usage_perc{model_name="roomy"}
        values: 0.9x30
      - series: vllm:num_requests_waiting{model_name="roomy"}
        values: 1x30
      - series: nv_trt_llm_kv_cache_block_metrics{model="trt", kv_cache_block_type="used"}
        values: 99x30
      - series: nv_trt_llm_kv_cache_block_metrics{model="trt", kv_cache_block_type="max"}
        values: 100x30
      - series: nv_trt_llm_request_metrics{model="trt", request_type="waiting"}
        values: 1x30
      - series: nv_trt_llm_kv_cache_block_metrics{model="trt-coping", kv_cache_block_type="used"}
        values: 99x30
      - series: nv_trt_llm_kv_cache_block_metrics{model="trt-coping", kv_cache_block_type="max"}
        values: 100x30
      - series: nv_trt_llm_request_metrics{model="trt-coping", request_type="waiting"}
        values: 0x30
      - series: nv_trt_llm_kv_cache_block_metrics{model="trt-roomy", kv_cache_block_type="used"}
        values: 90x30
      - series: nv_trt_llm_kv_cache_block_metrics{model="trt-roomy", kv_cache_block_type="max"}
        values: 100x30
      - series: nv_trt_llm_request_metrics{model="trt-roomy", request_type="waiting"}
        values: 1x30
    alert_rule_test:
      - {alertname: LlmserveKvCacheFull, eval_time: 9m, exp_alerts: []}
      - alertname: LlmserveKvCacheFull
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: full}
            exp_annotations:
              summary: The KV cache of full is full, and requests wait.
              description: Give the cache more memory, or add replicas.
          - exp_labels: {severity: warning, model_name: trt}
            exp_annotations:
              summary: The KV cache of trt is full, and requests wait.
              description: Give the cache more memory, or add replicas.

  - name: The replica that cannot be read is named
    interval: 1m
    input_series:
      - series: llmserve_metrics_source_up{source="replica", replica="a"}
        values: 0x30
      - series: llmserve_metrics_source_up{source="replica", replica="b"}
        values: 1x30
    alert_rule_test:
      - {alertname: LlmserveMetricsSourceDown, eval_time: 4m, exp_alerts: []}
      - alertname: LlmserveMetricsSourceDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, source: replica, replica: a}
            exp_annotations:
              summary: The metrics source replica cannot be read.
              description: Its panels are empty, and alerts on its series cannot fire.

# Serves one model on the CPU, with Prometheus and Grafana. See docs/deployment.md.
name: llmserve

services:
  llmserve:
    build:
      context: ..
      dockerfile: deploy/docker/cpu.Dockerfile
      args: [TORCH_INDEX_URL]
    command:
      - serve
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --host=0.0.0.0
      - --api-key-file=/run/secrets/api_key
      - --drain-seconds=30
    environment: [HF_TOKEN]
    secrets: [api_key]
    ports: ["127.0.0.1:9000:9000"]
    volumes: ["cache:/home/llmserve/.cache"]
    shm_size: 1gb # Triton's Python backend talks to its stub through /dev/shm.
    stop_grace_period: 45s # This must be longer than the drain timeout.
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    secrets: [api_key]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.2.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana_password
    secrets: [grafana_password]
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/var/lib/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]
    restart: unless-stopped

# Secrets come from variables. A file keeps its owner and mode, so containers could not read it.
secrets:
  api_key:
    environment: LLMSERVE_API_KEY
  grafana_password:
    environment: GRAFANA_PASSWORD

volumes:
  cache:
  prometheus:
  grafana:

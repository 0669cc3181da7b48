# This image has the frontend alone, with no Triton and no torch.
FROM python:3.12-slim-bookworm

RUN --mount=target=/src python3 -m venv /opt/llmserve \
    && /opt/llmserve/bin/pip install --no-cache-dir "/src[otel,valkey]"

RUN useradd --uid 10001 --user-group --create-home llmserve \
    && install -d -o llmserve -g llmserve /models /home/llmserve/.cache
# The user is numeric, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
WORKDIR /home/llmserve

# The address is a variable, so that a deployment can set it without replacing the command.
ENV TRITON_URL=triton:8001
EXPOSE 9000
HEALTHCHECK --start-period=10m CMD ["/opt/llmserve/bin/python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:9000/health/ready', timeout=5)"]
ENTRYPOINT ["/opt/llmserve/bin/llmserve"]
CMD ["serve", "--host", "0.0.0.0"]

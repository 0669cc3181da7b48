# This image has the frontend, the bundled Triton and the transformers engine.
# The bundled Triton needs glibc 2.35 and libpython, which this base has.
FROM python:3.12-slim-bookworm

# On x86-64 the default torch is a CUDA build of several gigabytes. Name an index of CPU builds.
ARG TORCH_INDEX_URL
RUN python3 -m venv /opt/llmserve \
    && /opt/llmserve/bin/pip install --no-cache-dir \
        ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} "torch>=2.13,<2.14"

# The cache is outside the home folder, which a volume may hide.
ENV LLMSERVE_CACHE_DIR=/opt/llmserve/cache
RUN --mount=target=/src /opt/llmserve/bin/pip install --no-cache-dir "/src[cpu,otel,valkey]" \
    && PIP_NO_CACHE_DIR=1 /opt/llmserve/bin/llmserve install-triton

RUN useradd --uid 10001 --user-group --create-home llmserve \
    && install -d -o llmserve -g llmserve /models /home/llmserve/.cache
# The user is numeric, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
WORKDIR /home/llmserve

EXPOSE 9000
HEALTHCHECK --start-period=10m CMD ["/opt/llmserve/bin/python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:9000/health/ready', timeout=5)"]
ENTRYPOINT ["/opt/llmserve/bin/llmserve"]
CMD ["serve", "--model-repository", "/models", "--host", "0.0.0.0"]

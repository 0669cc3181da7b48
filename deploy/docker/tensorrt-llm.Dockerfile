# This image adds llmserve to NVIDIA's Triton with TensorRT-LLM. Change the two versions together.
ARG TRITON_RELEASE=26.07
FROM nvcr.io/nvidia/tritonserver:${TRITON_RELEASE}-trtllm-python-py3
ARG TENSORRT_LLM_VERSION=1.2.1

# Keep this environment off PATH: Triton's Python backend uses the first python3 there.
# The base has pip, but may lack python3-venv, which only a venv with its own pip needs.
# Its pip constraints are for its own packages.
RUN --mount=target=/src python3 -m venv --without-pip /opt/llmserve \
    && PIP_CONSTRAINT= python3 -m pip --python /opt/llmserve/bin/python \
        install --no-cache-dir "/src[otel,valkey]"

# `--engine-python tensorrt-llm-python` runs llmserve's own engine on the image's TensorRT-LLM. The
# packages that it adds stay out of the stock backends' way.
RUN PIP_CONSTRAINT= python3 -m pip install --no-cache-dir --no-deps --target /opt/engine-packages \
        msgspec prometheus-client "llguidance>=1.7.6,<1.8" \
    && printf '#!/bin/sh\nPYTHONPATH=/opt/engine-packages:$PYTHONPATH exec python3 "$@"\n' \
        >/usr/local/bin/tensorrt-llm-python \
    && chmod +x /usr/local/bin/tensorrt-llm-python

# The build fails if the base holds another version, or one that its backend cannot use.
RUN report=$(/opt/llmserve/bin/llmserve doctor); status=$?; echo "$report"; [ $status = 0 ] \
    && echo "$report" | grep -qF "TensorRT-LLM: ${TENSORRT_LLM_VERSION}"

RUN useradd --uid 10001 --user-group --create-home llmserve \
    && install -d -o llmserve -g llmserve /models /home/llmserve/.cache
# The user is numeric, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
WORKDIR /home/llmserve

EXPOSE 9000
HEALTHCHECK --start-period=10m CMD ["/opt/llmserve/bin/python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:9000/health/ready', timeout=5)"]
# NVIDIA's entry point lets the image's CUDA run on an older driver, and then runs its arguments.
RUN test -x /opt/nvidia/nvidia_entrypoint.sh
ENTRYPOINT ["/opt/nvidia/nvidia_entrypoint.sh", "/opt/llmserve/bin/llmserve"]
CMD ["serve", "--model-repository", "/models", "--host", "0.0.0.0"]

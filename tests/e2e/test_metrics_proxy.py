"""Runs the metrics sidecar beside processes that write prometheus-client's files as vLLM does."""

import contextlib
import http.server
import os
import subprocess
import sys
import threading

import pytest

from llmserve.metrics import multiprocess
from tests.e2e.harness import Server
from tests.replies import assert_valid_exposition, total
from tests.unit.test_exposition import TRITON

WRITER = """
import sys
from prometheus_client import Counter, Gauge, Histogram
name = sys.argv[1]
Counter("vllm:prompt_tokens", "", ["model_name"]).labels(name).inc(2644)
running = Gauge("vllm:num_requests_running", "", ["model_name"], multiprocess_mode="mostrecent")
running.labels(name).set(3)
Histogram("vllm:from_a_later_release", "", ["model_name"]).labels(name).observe(1)
print(flush=True)
input()
"""


class Proxy(Server):
    command = ("metrics-proxy", "--port", "0")
    ready = r"Serving (http://\S+)/metrics\n"


@contextlib.contextmanager
def vllm(folder, name):
    env = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(folder)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITER, name], env=env, **pipes) as process:
        process.stdout.readline()
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def triton():
    release = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/slow":
                release.wait()
                return
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"<html>" if self.path == "/garbled" else TRITON.encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        release.set()
        server.shutdown()


def test_a_sidecar(triton, tmp_path):
    with Proxy("--triton-metrics-url", triton, "--multiproc-dir", tmp_path) as proxy:
        assert proxy.metric("vllm:prompt_tokens_total", model_name="m") == 2644
        with vllm(tmp_path, "owner/model"):
            (tmp_path / "counter_1.db").write_bytes(b"\xff\xff\xff\x0f" * 9)
            assert_valid_exposition(text := proxy.http.get("/metrics").text)
            assert total(text, "vllm:prompt_tokens_total") == 2644
            assert (
                total(text, "vllm:num_requests_running", model="m", model_name="owner/model") == 3
            )
            assert total(text, "vllm:from_a_later_release_count") == 1
            assert total(text, "llmserve_metrics_unreadable_files") == 1
            with vllm(tmp_path, "another"):
                assert proxy.metric("llmserve_metrics_ambiguous_model") == 2
                assert "--model-name" in proxy.output
        assert "num_requests_running" not in proxy.http.get("/metrics").text
        assert proxy.metric("vllm:prompt_tokens_total", model_name="owner/model") == 2644


def test_a_dead_processs_files_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(multiprocess, "_LINGER_SECONDS", 0)
    with vllm(tmp_path, "dead"):
        pass
    with vllm(tmp_path, "live") as live:
        text = multiprocess.MultiprocessFolder(tmp_path).read()
    assert ("dead" in text, "live" in text) == (False, True)
    assert {path.stem.rpartition("_")[2] for path in tmp_path.iterdir()} == {str(live.pid)}


def test_replicas_are_labelled_and_bad_ones_show_as_down(triton):
    by_name = triton.replace("127.0.0.1", "localhost")
    urls = [triton, f"{by_name}/slow", f"{by_name}/garbled"]
    with Proxy(*(f"--triton-metrics-url={url}" for url in urls)) as proxy:
        text = proxy.http.get("/metrics").text
    assert_valid_exposition(text)
    assert total(text, "vllm:prompt_tokens_total", replica=triton) == 2644
    assert f'llmserve_metrics_source_up{{replica="{by_name}",source="replica"}} 0' in text
    assert total(text, "llmserve_metrics_source_up") == 1

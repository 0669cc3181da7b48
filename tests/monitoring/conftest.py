"""Runs a real Prometheus that scrapes llmserve on vLLM, and a proxy of two stand-in Tritons."""

import contextlib
import shutil
import subprocess
import threading
import time
from collections.abc import Iterator
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import httpx
import pytest
import yaml

from tests.e2e.engine.conftest import VLLM_ENVIRONMENT
from tests.e2e.harness import KEY, MODEL, Server, eventually, free_port, write_model
from tests.monitoring.deployed import PROMETHEUS, load, promtool

FIXTURES = Path(__file__).parents[1] / "fixtures"
TARGETS = 3


class Proxy(Server):
    command = ("metrics-proxy", "--port", "0")
    ready = r"Serving (http://\S+)/metrics\n"


class Prometheus:
    def __init__(self, http: httpx.Client) -> None:
        self._http = http

    def is_ready(self) -> bool:
        try:
            return self._http.get("/-/ready").is_success
        except httpx.TransportError:
            return False

    def get(self, path: str, **parameters: str) -> Any:
        response = self._http.get(f"/api/v1/{path}", params=parameters)
        assert response.is_success, response.text
        return response.json()["data"]

    def query(self, expression: str) -> list[tuple[dict[str, str], float]]:
        found = self.get("query", query=expression)["result"]
        return [(series["metric"], float(series["value"][1])) for series in found]

    def wait_for_scrapes(self) -> None:
        """Waits until every target has been scraped since this call."""
        # The targets are counted, because one that has never been scraped has no `up` series.
        since = time.time()
        fresh = f"count(up == 1 and timestamp(up) > {since}) == {TARGETS}"
        eventually(lambda: self.query(f"{fresh} and min(llmserve_metrics_source_up) == 1"), 60)


@contextlib.contextmanager
def triton_with_a_gpu() -> Iterator[str]:
    handler = partial(SimpleHTTPRequestHandler, directory=FIXTURES)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/triton-with-tensorrt-llm.prom"
        finally:
            server.shutdown()


@contextlib.contextmanager
def scraping(folder: Path, server: Server, proxy: Server) -> Iterator[Prometheus]:
    """Runs Prometheus on the committed configuration, with local addresses, key and intervals."""
    config = load(PROMETHEUS / "prometheus.yml")
    config["global"] = {"scrape_interval": "2s", "evaluation_interval": "2s"}
    (job,) = config["scrape_configs"]
    job["authorization"]["credentials_file"] = str(folder / "key")
    job["static_configs"] = [
        {"targets": [target.url.removeprefix("http://")], "labels": {"instance": name}}
        # The proxy is listed twice, as two frontends report the same replicas.
        for name, target in {"llmserve": server, "proxy-a": proxy, "proxy-b": proxy}.items()
    ]
    (folder / "key").write_text(KEY + "\n")
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(PROMETHEUS / "alerts.yml", folder)
    promtool("check", "config", folder / "prometheus.yml")

    address = f"127.0.0.1:{free_port()}"
    command = [
        "prometheus",
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address={address}",
    ]
    with (
        httpx.Client(base_url=f"http://{address}", timeout=30, trust_env=False) as http,
        subprocess.Popen(command) as process,
    ):
        try:
            prometheus = Prometheus(http)
            eventually(prometheus.is_ready)
            yield prometheus
        finally:
            process.kill()


def send_traffic(server: Server) -> None:
    schema = {"name": "answer", "schema": {"enum": ["yes", "no"]}}
    constrained = {"type": "json_schema", "json_schema": schema}
    server.chat("Count to ten.", max_tokens=4, temperature=0).raise_for_status()
    server.chat("Is it day?", max_tokens=16, response_format=constrained).raise_for_status()
    assert server.chat(temperature=-1).status_code == 400


@pytest.fixture(scope="package")
def prometheus(pytestconfig, tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitoring")
    arguments = {"model": MODEL, "dtype": "float32", "enforce_eager": True, "max_model_len": 512}
    # Triton's name differs from the public one, so a filter on the wrong label finds nothing.
    arguments["served_model_name"] = "m"
    write_model(folder / "models/smol", arguments, "vllm", pytestconfig.getoption("engine_python"))
    with (
        Server("--model-repository", folder / "models", env=VLLM_ENVIRONMENT) as server,
        triton_with_a_gpu() as first,
        triton_with_a_gpu() as second,
        Proxy("--triton-metrics-url", first, "--triton-metrics-url", second) as proxy,
        scraping(folder, server, proxy) as prometheus,
    ):
        # The first round makes the series, and the second gives them a rate.
        for _ in range(2):
            send_traffic(server)
            prometheus.wait_for_scrapes()
        yield prometheus

import contextlib
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.compatibility import CELLS, untrue_cells
from tests.e2e.engine.conftest import MAX_NUM_SEQS
from tests.e2e.harness import KEY, chat_body, eventually
from tests.replies import assert_valid_exposition, chat_reply, error_reply, total

ENDLESS = {"max_tokens": 1900, "ignore_eos": True}
CORE_FAMILIES = {
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:kv_cache_usage_perc",
    "vllm:prompt_tokens_total",
    "vllm:generation_tokens_total",
    "vllm:request_success_total",
    "vllm:time_to_first_token_seconds",
    "vllm:inter_token_latency_seconds",
    "vllm:e2e_request_latency_seconds",
}


def families(exposition):
    return {line.split()[2] for line in exposition.splitlines() if line.startswith("# TYPE")}


@contextlib.contextmanager
def abandoned_chat(server, **fields):
    """Sends a request whose client hangs up at the end of the block."""
    body = json.dumps(chat_body("Count.", **fields)).encode()
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {KEY}\r\n"
        f"Content-Length: {len(body)}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(head.encode() + body)
        yield


def wait_for_load(server, running, waiting):
    names = "vllm:num_requests_running", "vllm:num_requests_waiting"
    eventually(lambda: [server.metric(name, model="m") for name in names] == [running, waiting], 30)


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_stops_the_generation(server, stream):
    before = server.metric("llmserve_requests_total", outcome="disconnected")
    with abandoned_chat(server, stream=stream, **ENDLESS):
        wait_for_load(server, running=1, waiting=0)
    assert_engine_falls_idle(server)
    assert server.metric("llmserve_requests_total", outcome="disconnected") == before + 1


def test_a_disconnect_removes_a_queued_request(server):
    with abandoned_chat(server, n=MAX_NUM_SEQS, **ENDLESS):
        wait_for_load(server, running=MAX_NUM_SEQS, waiting=0)
        with abandoned_chat(server, stream=True, **ENDLESS):
            wait_for_load(server, running=MAX_NUM_SEQS, waiting=1)
        wait_for_load(server, running=MAX_NUM_SEQS, waiting=0)
    assert_engine_falls_idle(server)


def test_a_request_with_a_lower_priority_value_passes_the_queue(server, engine):
    if engine != "vllm":
        assert error_reply(server.chat(priority=-1), 400).param == "priority"
        return
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as others:
        others.enter_context(abandoned_chat(server, n=MAX_NUM_SEQS - 1, **ENDLESS))
        with abandoned_chat(server, **ENDLESS):
            wait_for_load(server, running=MAX_NUM_SEQS, waiting=0)
            others.enter_context(abandoned_chat(server, **ENDLESS))
            wait_for_load(server, running=MAX_NUM_SEQS, waiting=1)
            urgent = pool.submit(server.chat, priority=-1, max_tokens=1)
            wait_for_load(server, running=MAX_NUM_SEQS, waiting=2)
        chat_reply(urgent.result())
        wait_for_load(server, running=MAX_NUM_SEQS, waiting=0)  # No other request has finished.
    wait_for_load(server, running=0, waiting=0)


def assert_engine_falls_idle(server):
    """Checks CPU use too, because the gauges would fall even if the model kept generating."""
    wait_for_load(server, running=0, waiting=0)
    engine = server.find('"model": "m"')
    processes = [engine, *engine.children(recursive=True)]
    eventually(lambda: sum(process.cpu_percent(0.3) for process in processes) < 20)


def test_metrics_are_one_exposition_with_every_source(server, engine):
    wait_for_load(server, running=0, waiting=0)
    before = server.http.get("/metrics").text
    usage = chat_reply(server.chat(max_tokens=5)).usage

    def increase(name):
        return server.metric(name, model="m") - total(before, name, model="m")

    eventually(lambda: increase("vllm:generation_tokens_total") == usage.completion_tokens)
    assert increase("llmserve_completion_tokens_total") == usage.completion_tokens
    assert increase("vllm:prompt_tokens_total") == usage.prompt_tokens
    assert increase("llmserve_prompt_tokens_total") == usage.prompt_tokens
    assert increase("vllm:time_to_first_token_seconds_count") == 1
    assert increase("nv_inference_request_success") == 1

    exposition = server.http.get("/metrics").text
    assert_valid_exposition(exposition)
    assert total(exposition, "llmserve_metrics_source_up") == 2
    assert total(exposition, "vllm:prompt_tokens_total", model_name="m") > 0
    recorded = (Path(__file__).parents[2] / "fixtures/vllm-multiprocess.prom").read_text()
    expected = families(recorded) if engine == "vllm" else CORE_FAMILIES
    assert expected - families(exposition) == set()


def test_health(server):
    assert server.http.get("/health/live").status_code == 200
    assert server.http.get("/health/ready").status_code == 200


def test_nothing_listens_beyond_loopback_and_triton_has_no_port(server):
    def addresses(process):
        listening = [c for c in process.net_connections("inet") if c.status == psutil.CONN_LISTEN]
        return {connection.laddr.ip for connection in listening}

    assert addresses(server.find("bin/tritonserver")) == set()
    assert set().union(*map(addresses, server.descendants())) <= {"127.0.0.1"}


def test_the_frontend_has_not_loaded_torch(server):
    assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()


def test_the_compatibility_table_is_true(server, engine):
    if engine != "tensorrt-llm":
        assert untrue_cells(server, engine, embedder="minilm") == []
        return
    # This engine has no column. Its page lists where it differs from vllm's.
    page = (Path(__file__).parents[3] / "docs/tensorrt-llm.md").read_text()
    refused = re.findall("`(.+?)`", page[page.index("| Refused field |") :].partition("\n\n")[0])
    expected = [str(c) for c in CELLS if c.field in refused and c.verdicts["vllm"] == "yes"]
    assert [cell for cell, _ in untrue_cells(server, "vllm", embedder="minilm")] == expected

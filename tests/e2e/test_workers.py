"""Several frontend processes on one port count, limit and store as one."""

import signal

import httpx

from tests.e2e.crowd import Crowd
from tests.e2e.harness import SYNTHETIC, Server, eventually
from tests.replies import assert_valid_exposition


def test_metrics_and_limits_are_right_in_total(tmp_path):
    (keys := tmp_path / "keys").write_text("sk-1\n")
    limits = ("--max-concurrent-requests", 20, "--max-queued-requests", 0)
    limits += ("--key-requests-per-minute", 9000, "--api-key-file", keys)
    with Server(*SYNTHETIC, "--workers", 2, *limits, "--state-url", f"sqlite:{keys}.db") as server:
        port = httpx.URL(server.url).port
        assert "is taken" in Server(*SYNTHETIC, "--workers", 2, "--port", port).failure()

        with Crowd(server, 40, max_tokens=150) as crowd:
            assert sorted(crowd.begun) == [200] * 20 + [429] * 20
            assert server.metric("llmserve_requests_running") == 20
        assert_valid_exposition(server.http.get("/metrics").text)
        assert server.metric("llmserve_requests_total", outcome="success") == 20
        assert server.metric("llmserve_requests_total", outcome="throttled") == 20
        assert server.metric("llmserve_completion_tokens_total") == 20 * 150
        assert server.metric("vllm:generation_tokens_total") == 20 * 150
        assert all(server.metric("llmserve_requests_total", worker=n) for n in "01")

        # Each request has a new connection, so a conversation goes from worker to worker.
        previous, lengths = None, []
        for _ in range(30):
            body = {"input": "Hi", "max_output_tokens": 1, "previous_response_id": previous}
            reply = server.http.post("/v1/responses", json=body, headers={"connection": "close"})
            previous = reply.raise_for_status().json()["id"]
            lengths.append(reply.json()["usage"]["input_tokens"])
        assert lengths == sorted(set(lengths))
        assert all(server.metric("llmserve_stored_responses_total", worker=n) for n in "01")

        def statuses(key):
            headers = {"authorization": f"Bearer {key}", "connection": "close"}
            body = {"prompt": "Hi"}
            replies = (server.http.post("/tokenize", json=body, headers=headers) for _ in range(20))
            return [reply.status_code for reply in replies]

        keys.write_text("sk-2 name=new requests_per_minute=3\n")
        eventually(lambda: set(statuses("sk-1")) == {401})
        assert sorted(statuses("sk-2")) == [200] * 3 + [429] * 17
        assert server.metric("llmserve_key_requests_total", key_name="new") == 20
        keys.write_text("sk-3")  # Only SIGHUP loads a file that has lost its last newline.
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: set(statuses("sk-3")) == {200})
        assert server.metric("llmserve_limits_shared") == 1

        server.find("llmserve.runtime.workers").kill()
        server.http = httpx.Client(base_url=server.url, headers=server.http.headers)
        eventually(lambda: server.output.count("ready, with a context") == 3)
        eventually(lambda: server.metric("process_open_fds", worker="1"))
        assert set(statuses("sk-3")) == {200}
        left = server.leftovers()
        with Crowd(server, 20, max_tokens=50) as crowd:
            server.process.terminate()
        assert all(ending.is_complete for ending in crowd.endings)
        assert server.process.wait(30) == 0
        assert left() == []
        assert "Traceback" not in server.output

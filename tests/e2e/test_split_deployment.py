"""Runs `llmserve serve --triton-url` in front of `llmserve triton`."""

import json

import pytest
import tritonclient.grpc as plain_client
from tritonclient.utils import InferenceServerException

from tests.e2e.harness import MODEL, Replica, Server, eventually, free_port, write_model
from tests.replies import (
    assert_valid_exposition,
    chat_chunks,
    chat_reply,
    error_reply,
    streamed_text,
)


@pytest.fixture
def repository(tmp_path):
    write_model(tmp_path / "m", {"model": MODEL, "text": "one two", "step_ms": 1}, "synthetic")
    return tmp_path


def test_a_frontend_needs_nothing_but_the_replicas_addresses(repository):
    write_model(repository / "broken", {"model": MODEL, "max_model_len": -1}, "synthetic")
    address = f"127.0.0.1:{(port := free_port())}"
    with (
        Replica("--model-repository", repository, "--grpc-port", port) as replica,
        Server("--triton-url", address, "--triton-metrics-url", replica.url) as server,
    ):
        assert f"--triton-url {address} " in replica.output
        assert "Not serving broken: " in replica.output
        assert streamed_text(chat_chunks(server.chat(stream=True))) == "one two"
        error_reply(server.chat(model="broken"), 503)
        assert_valid_exposition(server.http.get("/metrics").text)
        assert server.metric("vllm:generation_tokens_total", model="m") == 3
        assert server.metric("llmserve_requests_total", model="m") == 1
        with pytest.raises(InferenceServerException, match="not allowed"):
            plain_client.InferenceServerClient(address).unload_model("m")

        assert replica.http.get("/health/ready").status_code == 200
        replica.find("llmserve.worker").kill()
        for status in (503, 200):
            eventually(
                lambda status=status: replica.http.get("/health/ready").status_code == status
            )


def test_a_reload_behind_the_frontends_back_is_never_served_by_the_old_card(repository):
    address = f"127.0.0.1:{(port := free_port())}"
    explicit = ("--model-control-mode", "explicit", "--load-model", "*")
    with (
        Replica("--model-repository", repository, "--grpc-port", port, *explicit),
        Server("--triton-url", address) as server,
    ):
        chat_reply(server.chat())
        changed = {"model": MODEL, "text": "three", "max_model_len": 64}
        (repository / "m/1/model.json").write_text(json.dumps(changed))
        plain_client.InferenceServerClient(address).load_model("m")
        assert (
            "replaced"
            in error_reply(eventually(lambda: (r := server.chat()).is_error and r), 503).message
        )
        eventually(lambda: server.openai.models.retrieve("m").max_model_len == 64)
        assert chat_reply(server.chat()).choices[0].message.content == "three"

"""Runs `llmserve serve --triton-url` in front of `llmserve triton`."""

import contextlib
import json

import pytest
import tritonclient.grpc as plain_client

from llmserve.triton.base import ModelVersion, TensorRequest
from llmserve.triton.client import Tls, TritonClient
from llmserve.triton.errors import TritonError, TritonRefused
from llmserve.triton.security import key_header
from tests.certificates import write_certificate
from tests.e2e.harness import MODEL, Replica, Server, eventually, free_port, write_model
from tests.replies import (
    assert_valid_exposition,
    chat_chunks,
    chat_reply,
    error_reply,
    streamed_text,
)

SECRET = "a key: with=anything, in it"


@pytest.fixture
def repository(tmp_path):
    write_model(tmp_path / "m", {"model": MODEL, "text": "one two", "step_ms": 1}, "synthetic")
    return tmp_path


async def assert_strangers_are_refused(port, ca, client, stranger):
    def connect(trusted=ca, presented=client, name="localhost", key=SECRET):
        pair = (presented.key.read_bytes(), presented.file.read_bytes()) if presented else ()
        tls = trusted and Tls(trusted.file.read_bytes(), *pair, server_name=name)
        return contextlib.aclosing(TritonClient(f"127.0.0.1:{port}", tls, key_header(key)))

    for mistake, advice in [
        ({"key": "wrong"}, "refused the key"),
        ({"key": None}, "refused the key"),
        ({"trusted": stranger}, "certificate is not trusted"),
        ({"name": "elsewhere"}, "for another name"),
        ({"trusted": None}, "if it uses TLS"),
        ({"presented": None}, "--triton-client-cert"),
        ({"presented": stranger}, "--triton-client-cert"),
    ]:
        async with connect(**mistake) as triton:
            with pytest.raises(TritonRefused, match=advice):
                await triton.index()
    async with connect(key="wrong") as triton:
        stream = triton.stream(model := ModelVersion("m", "1"))
        stream.send("1", {})
        infer = triton.call(model, TensorRequest({}, {}, {}, "1"))
        for call in (anext(aiter(stream)), infer, triton.config(model), triton.unload("m")):
            with pytest.raises(TritonRefused, match="refused the key"):
                await call
    async with connect() as triton:  # Not even a frontend may change this replica's models.
        with pytest.raises(TritonError, match="not allowed"):
            await triton.unload("m")


async def test_a_frontend_needs_only_the_replicas_addresses_and_keys(repository, tmp_path_factory):
    write_model(repository / "broken", {"model": MODEL, "max_model_len": -1}, "synthetic")
    folder = tmp_path_factory.mktemp("tls")
    ca, stranger = write_certificate(folder, "ca"), write_certificate(folder, "stranger")
    own = write_certificate(folder, "localhost", signed_by=ca)
    client = write_certificate(folder, "frontend", signed_by=ca)
    address, env = f"localhost:{(port := free_port())}", {"LLMSERVE_TRITON_API_KEY": SECRET}
    serving = ("--grpc-port", port, "--grpc-tls-cert", own.file, "--grpc-tls-key", own.key)
    serving += ("--grpc-client-ca", ca.file)
    calling = ("--triton-url", address, "--triton-ca", ca.file)
    calling += ("--triton-client-cert", client.file, "--triton-client-key", client.key)
    with (
        Replica("--model-repository", repository, *serving, env=env) as replica,
        Server(*calling, "--triton-metrics-url", replica.url, env=env) as server,
    ):
        assert f"--triton-url {address} " in replica.output
        assert "Not serving broken: " in replica.output
        assert streamed_text(chat_chunks(server.chat(stream=True))) == "one two"
        error_reply(server.chat(model="broken"), 503)
        assert_valid_exposition(server.http.get("/metrics").text)
        assert server.metric("vllm:generation_tokens_total", model="m") == 3
        assert server.metric("llmserve_requests_total", model="m") == 1

        await assert_strangers_are_refused(port, ca, client, stranger)
        command_lines = [" ".join(process.cmdline()) for process in replica.descendants()]
        assert SECRET not in "".join([*command_lines, replica.output, server.output])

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
        Replica("--model-repository", repository, "--grpc-port", port, *explicit) as replica,
        Server("--triton-url", address) as server,
    ):
        assert f"--triton-url {address} --triton-metrics-url" in replica.output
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

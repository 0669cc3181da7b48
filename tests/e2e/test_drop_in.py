"""Runs the command line of Triton's stock OpenAI frontend, on a repository made for that."""

import json

import httpx
import pytest
import tritonclient.grpc as plain_client

from tests.e2e.harness import MODEL, Server, free_port
from tests.replies import chat_reply, error_reply

ADMIN = {"admin": "a b"}
HTTP_PORT, GRPC_PORT = free_port(), free_port()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("stock")
    for name in ("m", "spare"):
        (root / "models" / name / "1").mkdir(parents=True)
        (root / "models" / name / "config.pbtxt").write_bytes(
            b'backend: "vllm"\r\ninstance_group [{ count: 1 kind: KIND_MODEL }]\r\n'
            b'parameters { key: "REPORT_CUSTOM_METRICS" value { string_value: "true" } }\r\n'
        )
        arguments = {"model": MODEL, "text": "word " * 40, "step_ms": 1}
        (root / "models" / name / "1/model.json").write_text(json.dumps(arguments))
    (root / "template.jinja").write_text("{{ messages[-1].content }}")
    flags = f"""--model-repository {root}/models --tokenizer {MODEL} --backend vllm
        --lora-separator _lora_ --tritonserver-log-verbose-level 0 --host 127.0.0.1
        --tool-call-parser llama3 --max-tool-call-parse-bytes 12 --default-max-tokens 16
        --chat-template {root}/template.jinja --model-control-mode explicit --load-model m
        --openai-port 0 --uvicorn-log-level info --http-max-input-size 2000
        --enable-kserve-frontends --kserve-http-port {HTTP_PORT} --kserve-grpc-port {GRPC_PORT}
        --engine synthetic --openai-restricted-api metrics,health probe p""".split()
    restriction = ("--openai-restricted-api", "model-repository", "Admin", "a b")
    with Server(*flags, *restriction) as server:
        yield server


def test_prompt_and_reply_settings(server):
    reply = chat_reply(server.chat())
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (1, 16)
    tools = [{"type": "function", "function": {"name": "f"}}]
    cut = chat_reply(server.chat(tools=tools)).choices[0]
    assert (cut.message.content, cut.finish_reason) == ("word word word", "length")
    error_reply(server.chat("x" * 2000), 413)
    assert '"POST /v1/chat/completions HTTP/1.1" 413' in server.output


def test_restricted_apis(server):
    for path in ("/v1/models", "/v1/models/m", "/metrics", "/health/ready"):
        error_reply(server.http.get(path), 401)
    assert server.http.get("/metrics", headers={"probe": "p"}).status_code == 200
    assert server.http.get("/health/live").status_code == 200
    error_reply(server.http.post("/v1/models/m/unload", headers={"probe": "p"}), 401)


def test_loading_and_unloading(server):
    def control(model, verb):
        return server.http.post(f"/v1/models/{model}/{verb}", headers=ADMIN)

    error_reply(server.chat(model="spare"), 404)
    assert control("spare", "load").json()["id"] == "spare"
    assert "already loaded" in error_reply(control("spare", "load"), 400).message
    with server.stream(model="spare", max_tokens=500, ignore_eos=True) as running:
        assert control("spare", "unload").json() == {"status": "success", "model": "spare"}
        assert running.read().endswith(b"[DONE]\n\n")
    error_reply(server.chat(model="spare"), 404)
    error_reply(control("spare", "unload"), 400)
    error_reply(control("..%2Fmodels%2Fm", "load"), 404)


def test_tritons_own_ports(server):
    body = {"text_input": "Hi", "max_tokens": 2, "exclude_input_in_output": True}
    response = httpx.post(f"http://127.0.0.1:{HTTP_PORT}/v2/models/m/generate", json=body)
    assert response.json()["text_output"] == "word word"
    assert plain_client.InferenceServerClient(f"127.0.0.1:{GRPC_PORT}").is_model_ready("m")


def test_the_documentation_pages(server):
    assert server.http.get("/docs").status_code == 200
    schemas = server.http.get("/openapi.json").json()["components"]["schemas"]
    assert "response_format" in schemas["ChatBody"]["properties"]

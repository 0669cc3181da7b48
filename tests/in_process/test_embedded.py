"""Tests `--in-process` on the bindings that scripts/test-in-process sets up."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.e2e.harness import MODEL, Server, alive, eventually, write_model
from tests.e2e.tensors.calls import factor, send_command
from tests.networks import ROOT, package, write_multiplier
from tests.replies import chat_chunks, chat_reply, error_reply, streamed_text
from tests.standins import layout

EXECUTABLE = Path(__file__).parents[2] / ".venv-in-process/bin/llmserve-in-process"
TEXT = "two words 鱻 🦜"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("embedded")
    write_model(root / "models/m", {"model": MODEL, "text": TEXT, "step_ms": 5}, "synthetic")
    write_model(root / "models/broken", {"model": MODEL, "max_model_len": -1}, "synthetic")
    package("onnx", write_multiplier(root / "m.onnx", 2), root / "models", "double")
    flags = ("--input", "command:BYTES:1", "--output", "received:BYTES:1")
    package("python", ROOT / "tests/standins/tensor_model.py", root / "models", "scripted", *flags)
    layout.write_llm_api(root / "models/api")
    flags = (
        "--model-repository",
        root / "models",
        "--tokenizer",
        layout.write_tokenizer(root / "t"),
    )
    explicit = ("--model-control-mode", "explicit", "--load-model", "*")
    env = {"STANDIN_JOURNAL": str(root / "journal")}
    with Server("--in-process", *flags, *explicit, executable=EXECUTABLE, env=env) as server:
        server.journal = root / "journal"
        yield server


def test_triton_is_in_the_frontends_process(server):
    assert "libtritonserver" in Path(f"/proc/{server.process.pid}/maps").read_text()
    assert "tritonserver" not in [process.name() for process in server.descendants()]
    assert "Not serving broken: the synthetic engine cannot honour" in server.output
    assert server.http.get("/health/ready").status_code == 200


@pytest.mark.parametrize("model", ["m", "api"])
def test_streams_side_by_side(server, model):
    def stream(_):
        return streamed_text(chat_chunks(server.chat(f"say:{TEXT}", model=model, stream=True)))

    with ThreadPoolExecutor(16) as pool:
        assert set(pool.map(stream, range(64))) == {TEXT}
    triton_requests = server.metric("nv_inference_request_success", model=model)
    if model == "m":  # On llmserve's backend, the 16 that run at once may share a Triton request.
        assert server.metric("vllm:request_success_total", model=model) == 64
        assert triton_requests >= 64 / 16
    else:
        assert triton_requests >= 64


def test_tensor_models(server):
    assert factor(server, "double") == 2
    (row,) = server.http.get("/v2/models/double/stats").json()["model_stats"]
    assert row["name"] == "double"
    reply = send_command(server, "echo", parameters={"mine": 1, "sequence_id": 7}).json()
    assert json.loads(reply["outputs"][0]["data"][0]) == {"parameters": {"mine": 1}, "sequence": 7}
    assert send_command(server, "fail").json() == {"error": "The model failed: out of paper"}


def test_a_client_that_leaves_stops_the_engine(server):
    with server.stream(max_tokens=8000, ignore_eos=True), server.stream("say:forever", model="api"):
        assert server.metric("vllm:num_requests_running") == 1
    eventually(lambda: server.metric("vllm:request_success", finished_reason="abort") == 1)
    eventually(lambda: "cancelled" in server.journal.read_text())


def test_unloading_and_loading(server):
    server.http.post("/v1/models/m/unload").raise_for_status()
    error_reply(server.chat(), 404)
    server.http.post("/v1/models/m/load").raise_for_status()
    assert chat_reply(server.chat()).choices[0].message.content == TEXT


def test_ctrl_c_leaves_nothing(server):
    processes = server.descendants()
    with server.stream(max_tokens=8000, ignore_eos=True) as response:
        server.ctrl_c()
        assert b"shutting down" in response.read()
    assert server.process.wait(30) == 0
    eventually(lambda: not alive(processes))
    assert "Traceback" not in server.output

"""Checks what a user sees when a server starts, stops or fails to start."""

import json
import os
import shutil
import socket
import subprocess
import venv
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from llmserve.triton.installation import install_bundled
from tests.e2e.harness import KEY, MODEL, SYNTHETIC, Server, eventually, write_model
from tests.replies import chat_reply, error_object, error_reply

ROOT = Path(__file__).parents[2]


def last_event(lines):
    return json.loads([line for line in lines if line][-1].removeprefix("data: "))


def test_ctrl_c_ends_streams_with_an_error_and_leaves_nothing():
    with Server(*SYNTHETIC) as server, server.stream() as response:
        left = server.leftovers()
        server.ctrl_c()
        assert "shutting down" in error_object(last_event(response.iter_lines())).message
        assert server.process.wait(30) == 0
        assert left() == []
        assert "Traceback" not in server.output


def test_ctrl_c_while_loading_leaves_nothing():
    server = Server(MODEL)
    try:
        eventually(lambda: "loading on" in server.output, 120)
        left = server.leftovers()
        server.ctrl_c()
        assert server.process.wait(30) == 0
        assert left() == []
        assert "Traceback" not in server.output
    finally:
        server.__exit__()


def test_sigkill_of_the_frontend_leaves_nothing():
    with Server(*SYNTHETIC) as server, server.stream():
        left = server.leftovers()
        server.process.kill()
        eventually(lambda: left() == [])


def test_the_examples_and_their_neighbours_each_keep_their_own_template(tmp_path):
    repository = shutil.copytree(ROOT / "model_repo", tmp_path / "modèles 1")
    files = snapshot_download(MODEL, allow_patterns=["*.json"])
    write_model(repository / "terse", {"model": "weights"}, "synthetic", None)
    weights = shutil.copytree(
        files,
        repository / "terse/1/weights",
        ignore=lambda _, names: [n for n in names if not n.endswith(".json")],
    )
    (weights / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    write_model(
        repository / "broken",
        {"model": MODEL, "served_model_name": "owner/b", "swap_space": 1},
        "synthetic",
        None,
    )
    write_model(repository / "a space", {"model": MODEL}, "synthetic", None)

    with Server("--model-repository", repository) as server:
        listed = {model.id: model.max_model_len for model in server.openai.models.list()}
        assert listed == {"load-test": 8192, "smollm2": 4096, "terse": 8192}
        counts = {
            name: chat_reply(server.chat(model=name, max_tokens=1)).usage.prompt_tokens
            for name in listed
        }
        assert counts == {"load-test": 31, "smollm2": 31, "terse": 1}
        error_reply(server.chat(model="owner/b"), 503)
        assert "Not serving a space: rename its folder" in server.output
        assert (
            "Not serving broken: the synthetic engine cannot honour 'swap_space'" in server.output
        )


def test_a_triton_on_the_path_is_preferred_and_the_curl_line_works(tmp_path):
    bundled = install_bundled()
    path = f"{bundled.executable.parent}{os.pathsep}{bundled.environment['PATH']}"
    env = bundled.environment | {"PATH": path, "LLMSERVE_CACHE_DIR": str(tmp_path)}
    with Server(*SYNTHETIC, env=env) as server:
        assert "With your key in LLMSERVE_API_KEY:" in server.output
        assert KEY not in server.output
        (curl,) = [line for line in server.output.splitlines() if line.startswith("  curl ")]
        reply = subprocess.check_output(
            ["sh", "-c", curl], env=os.environ | {"LLMSERVE_API_KEY": KEY}
        )
    assert json.loads(reply)["usage"]["completion_tokens"] == 64
    assert list(tmp_path.iterdir()) == []


def test_an_engine_interpreter_that_lacks_a_library(tmp_path):
    venv.create(tmp_path, symlinks=True)
    line = Server(*SYNTHETIC, "--engine-python", tmp_path / "bin/python").failure()
    assert line == f"error: m: {tmp_path}/bin/python cannot import msgspec: install it there"


def test_a_taken_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert Server(MODEL, "--port", port).failure().startswith(f"error: port {port} is taken")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["./no/such/folder"], "neither a folder nor a Hugging Face id"),
        ([f"{MODEL}-typo"], "check its spelling"),
        (["--model-repository", ROOT / "model_repo/smollm2"], "give the folder that holds it"),
        ([MODEL, "--in-process"], "needs NVIDIA's 'tritonserver' package"),
        ([MODEL, "--engine", "vllm"], 'pip install ".[vllm]"'),
        ([MODEL, "--engine-arg", "gpu_memory_utilization=0.5"], "'gpu_memory_utilization'"),
    ],
    ids=["folder", "id", "repository", "bindings", "extra", "argument"],
)
def test_a_mistake_gets_one_line_of_advice(arguments, advice):
    line = Server(*arguments, env={"HF_HUB_OFFLINE": "1"}).failure()
    assert line.startswith("error: ")
    assert advice in line
    assert "Exception" not in line

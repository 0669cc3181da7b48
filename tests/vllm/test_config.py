"""Compares the engine that llmserve configures with that of `vllm serve`, on real vLLM."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from typer.testing import CliRunner

from llmserve.cli.main import app
from tests.e2e.engine.conftest import EMBEDDER, VLLM_ENVIRONMENT
from tests.e2e.harness import MODEL

# Each of these follows both `llmserve serve` and `vllm serve`.
COMMAND_LINES = {
    "defaults": MODEL,
    "embedding": f"""{EMBEDDER} --pooler-config '{{"use_activation": false}}'""",
    "tuned": f"""
        {MODEL} --max-model-len 1K --max_num_batched_tokens=512 -tp 3 --scheduling-policy priority
        -sc '{{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4}}'
        --aggregate-engine-logging --no-enable-prefix-caching --gpu-memory-utilization 0.5 -O1
        --kv-events-config.publisher zmq --override-generation-config.top_k 5 --dtype half
        --ignore-patterns '*.pt' '*.onnx' --enable-auto-tool-choice --tool-call-parser hermes
    """,
    "three nodes": f"{MODEL} -tp 3 --nnodes 3",
}
# docs/serving.md gives the reason for each.
DELIBERATE = {
    "model_config.max_logprobs": "160",
    "structured_outputs_config.backend": "'guidance'",
}
GPUS = {"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b,GPU-c,GPU-d,GPU-e,GPU-f"}
PLACEMENTS = {
    "first": ({}, [0, None], GPUS["CUDA_VISIBLE_DEVICES"]),
    "second": ({}, [1, None], "GPU-b"),
    "KIND_GPU": ({}, [0, 2], "GPU-c"),
    "parallel": ({"tensor_parallel_size": "3"}, [1, None], "GPU-d,GPU-e,GPU-f"),
}


def compared(command_line, h100):
    flags = [*shlex.split(command_line), "--served-model-name", "m"]
    with (
        mock.patch("llmserve.runtime.server.run_server") as run_server,
        mock.patch("llmserve.cli.serve.configure_logging"),
    ):
        assert CliRunner().invoke(app, ["serve", *flags]).exit_code == 0
    (model,) = run_server.call_args.args[0].each_model()
    arguments = model.engine_args | {"model": model.model, "served_model_name": ["m"]}
    return {"arguments": arguments, "flags": ["--model", *flags], "h100": h100}


@pytest.fixture(scope="module")
def resolved(pytestconfig):
    cases = {
        f"{name} on {device}": compared(command_line, device == "H100")
        for name, command_line in COMMAND_LINES.items()
        for device in ("CPU", "H100")
    }
    for name, (arguments, instance, _) in PLACEMENTS.items():
        arguments = {"model": MODEL} | arguments
        cases[name] = {"arguments": arguments, "instance": instance, "environment": GPUS}
    run = subprocess.run(
        [pytestconfig.getoption("engine_python"), "-m", "tests.vllm.resolve"],
        input=json.dumps(cases),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        cwd=Path(__file__).parents[2],
        env=os.environ | VLLM_ENVIRONMENT | {"VLLM_HOST_IP": "127.0.0.1"},
    )
    return json.loads(run.stdout.splitlines()[-1])


@pytest.mark.parametrize("device", ["CPU", "H100"])
@pytest.mark.parametrize("name", COMMAND_LINES)
def test_the_configuration_is_that_of_vllm_serve(resolved, name, device):
    ours, theirs = (resolved[f"{name} on {device}"][side] for side in ("ours", "theirs"))
    assert len(theirs) > 300
    differing = {key: ours.get(key) for key in ours | theirs if ours.get(key) != theirs.get(key)}
    del differing["instance_id"]  # It is the time of day.
    del differing["AsyncLLM.client_addresses"]  # Here None and {} both mean that there are none.
    copies = re.compile(r"speculative_config\.(draft|target)_(?=model_config)")
    assert {(copies.sub("", key), value) for key, value in differing.items()} == DELIBERATE.items()


@pytest.mark.parametrize("device", ["CPU", "H100"])
def test_a_headless_node_differs_from_its_leader_only_in_rank(resolved, device):
    leader, node = (resolved[f"three nodes on {device}"][side] for side in ("ours", "headless"))
    assert len(node) > 300
    differing = {key for key in node if node[key] != leader.get(key)}
    assert differing == {"instance_id", "parallel_config.node_rank"}


def test_min_p_is_known_to_be_refused_only_beside_speculation(resolved):
    assert resolved["tuned on CPU"]["refuses min_p"] == [True, False]


def test_an_h100_gets_its_full_batch(resolved):
    ours = resolved["defaults on H100"]["ours"]
    assert ours["scheduler_config.max_num_seqs"] == "1024"
    assert ours["scheduler_config.max_num_batched_tokens"] == "8192"


@pytest.mark.parametrize("name", PLACEMENTS)
def test_an_instance_sees_its_own_gpus(resolved, name):
    assert resolved[name]["gpus"] == PLACEMENTS[name][-1]

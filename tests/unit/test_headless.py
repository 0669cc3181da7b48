"""Runs `llmserve headless` over a stand-in for the module that calls vLLM."""

import json
import signal
import sys

import pytest
from typer.testing import CliRunner

from llmserve.cli.main import app
from tests.e2e.harness import MODEL, Server, alive, eventually, write_model

TWO_NODES = {"model": MODEL, "nnodes": 2, "master_addr": "leader"}
# This interpreter starts one worker, prints its arguments, and then does as `model.json` says.
PYTHON = """#!{python}
import json, runpy, subprocess, sys, time, types

def run(spec, on_leader_lost):
    subprocess.Popen(["sleep", "600"])
    print("Running", json.dumps(spec.arguments), flush=True)
    if spec.arguments.get("then") == "fail":
        raise ValueError("out of\\nmemory")
    if spec.arguments.get("then") == "lose":
        on_leader_lost()
    time.sleep(600)

sys.modules["llmserve.worker.engines.vllm_headless"] = types.SimpleNamespace(run=run)
module, sys.argv = sys.argv[3], sys.argv[3:]
runpy.run_module(module, run_name="__main__")
"""


class Node(Server):
    command = ("headless", "--node-rank", "1")

    def __enter__(self):
        return self

    def arguments(self):
        eventually(lambda: self.output.endswith("}\n") or self.process.poll(), 60)
        assert self.process.poll() is None, self.output
        return json.loads(self.output.partition("Running ")[2])


@pytest.fixture
def python(tmp_path):
    path = tmp_path / "python"
    path.write_text(PYTHON.format(python=sys.executable))
    path.chmod(0o755)
    return path


@pytest.fixture
def repository(tmp_path, python):
    write_model(tmp_path / "models/m", TWO_NODES, "vllm", str(python))
    return tmp_path / "models"


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -9)])
def test_it_runs_the_live_version_and_leaves_no_worker_behind(repository, ending, status):
    (repository / "m/2").mkdir()
    (repository / "m/2/model.json").write_text(json.dumps(TWO_NODES | {"model": "newer"}))
    (repository / "m.rollout.json").write_text('{"live": 1}')
    write_model(repository / "other", {"model": MODEL}, "vllm")
    flags = ("m", "--model-repository", repository, "--master-addr", "elsewhere")
    with Node(*flags, env={"TMPDIR": str(repository.parent)}) as node:
        own = {"node_rank": 1, "master_addr": "elsewhere", "served_model_name": ["m"]}
        assert node.arguments() == TWO_NODES | own
        processes = node.descendants()
        assert len(processes) == 2
        node.process.send_signal(ending)
        assert node.process.wait(20) == status
        eventually(lambda: not alive(processes))


def test_it_takes_a_model_with_engine_arguments(python):
    flags = ("--engine-arg", "nnodes=2", "--master-addr", "leader", "--engine-python", python)
    with Node(MODEL, *flags) as node:
        assert node.arguments() == TWO_NODES | {"node_rank": 1, "served_model_name": [MODEL]}


@pytest.mark.parametrize(
    ("then", "error"), [("fail", "out of memory"), ("lose", "the leader's engine has stopped")]
)
def test_a_failure_is_one_line_and_status_1(repository, then, error):
    node = Node("--model-repository", repository, "--engine-arg", f"then={then}")
    assert node.failure() == f"error: {error}"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("m", "give a --node-rank from 1 to 1"),
        ("m --node-rank 0", "the leader has rank 0"),
        ("m --node-rank 2", "from 1 to 1"),
        ("m --node-rank 1 --engine-arg nnodes=1", "'nnodes' to 2 or more"),
        ("m --node-rank 1 --master-addr=", "the leader's address"),
        ("m --node-rank 1 --engine-arg model=x", "give the model as MODEL"),
        ("--node-rank 1", "one of the repository's models: cpu, m"),
        ("cpu --node-rank 1", "not on the vllm engine"),
    ],
)
def test_a_node_that_could_never_join_is_refused(repository, flags, words):
    write_model(repository / "cpu", TWO_NODES, "transformers")
    command = ["headless", "--model-repository", str(repository), *flags.split()]
    result = CliRunner().invoke(app, command)
    assert (result.exit_code, words in result.output) == (1, True), result.output

"""Runs the command for an engine of two ranks, on Open MPI if it is installed, or its stand-in."""

import json
import os
import subprocess
import sys

import pytest

from llmserve.triton import reaper
from llmserve.triton.launch import Launch
from tests.e2e.harness import eventually
from tests.standins import layout

# As in TensorRT-LLM, only the leader gets far enough to handle SIGTERM.
TRITON = """
import json, os, pathlib, signal, sys, time
def drain(*_):
    time.sleep(1.5)
    pathlib.Path("drained").touch()
    sys.exit()
role = "follower" if "--load-model=m" in sys.argv else "leader"
if role == "leader":
    signal.signal(signal.SIGTERM, drain)
pathlib.Path(role + ".part").write_text(json.dumps(sorted(os.sched_getaffinity(0))))
os.rename(role + ".part", role)
time.sleep(60)
"""


@pytest.mark.parametrize("orchestrates", [False, True], ids=["leader", "orchestrator"])
def test_the_ranks_have_every_core_and_time_to_drain(tmp_path, orchestrates):
    layout.write_script(tmp_path / "tritonserver", sys.executable, "-c", TRITON)
    layout.write_mpirun(tmp_path / "bin")
    (scratch := tmp_path / "scratch").mkdir()
    launch = Launch(tmp_path, tmp_path, scratch, engine_ranks={"m": 2}, engines_reload=orchestrates)
    command = [sys.executable, reaper.__file__, scratch, "llmserve-test-mpi"]
    command += launch.command(tmp_path / "tritonserver")
    env = os.environ | {"PATH": f"{os.environ['PATH']}:{tmp_path / 'bin'}"}
    ranks = [tmp_path / "leader"] if orchestrates else [tmp_path / "leader", tmp_path / "follower"]

    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, cwd=tmp_path, env=env) as run:
        eventually(lambda: all(rank.exists() for rank in ranks))
        run.stdin.write(reaper.DRAIN)
        run.wait(20)
    assert (tmp_path / "drained").exists()
    for rank in ranks:
        assert json.loads(rank.read_text()) == sorted(os.sched_getaffinity(0))

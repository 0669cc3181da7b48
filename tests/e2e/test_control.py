"""Hangs loads, freezes stubs, interrupts rollouts and closes the terminal, on real Triton."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil

from tests.e2e.crowd import Crowd
from tests.e2e.harness import (
    KEY,
    LLMSERVE,
    MODEL,
    SYNTHETIC,
    Replica,
    Server,
    alive,
    clean_environment,
    eventually,
    free_port,
    write_model,
)
from tests.replies import error_reply

ENGINE, STUB = "llmserve.worker", "triton_python_backend_stub"
EXPLICIT = ("--model-control-mode", "explicit")
# A plain Python model loads in a fraction of an engine's time. A file makes it hang at each stage.
PYTHON_MODEL = """
import pathlib, time

def wait(stage):
    while pathlib.Path(__file__).with_name(stage).exists():
        time.sleep(0.1)

wait("import")

class TritonPythonModel:
    def initialize(self, args):
        wait("initialize")

    def execute(self, requests):
        pass
"""
PYTHON_CONFIG = """
backend: "python"
input { name: "x" data_type: TYPE_FP32 dims: 1 }
output { name: "y" data_type: TYPE_FP32 dims: 1 }
"""


def write_python_model(folder, versions=(1,), hanging=(), stage="initialize"):
    for version in versions:
        (folder / str(version)).mkdir(parents=True)
        (folder / f"{version}/model.py").write_text(PYTHON_MODEL)
    for version in hanging:
        (folder / f"{version}/{stage}").touch()
    (folder / "config.pbtxt").write_text(PYTHON_CONFIG)


def write_rollout(repository, name, **fields):
    (repository / "draft").write_text(json.dumps(fields))
    (repository / "draft").replace(repository / f"{name}.rollout.json")


def read_rollout(repository, name):
    return json.loads((repository / f"{name}.rollout.json").read_text())


def admin(server, verb, name, **body):
    return server.http.post(f"/admin/models/{name}/{verb}", json=body)


def versions(server, name, state="ready"):
    """Counts, for each version, the replicas on which it is in this state."""
    models = server.http.get("/admin/models").json()["data"]
    rows = [row for model in models if model["id"] == name for row in model["versions"]]
    counts = {row["version"]: [*row["replicas"].values()].count(state) for row in rows}
    return {version: count for version, count in counts.items() if count}


def running(server, pattern):
    def is_match(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return re.search(pattern, " ".join(process.cmdline()))

    return list(filter(is_match, alive(server.descendants())))


def stubs(server, name, version=1):
    return running(server, f"{STUB} \\S*/{name}/{version}/")


def is_replaced(server, name, stub):
    """Says whether a stub has gone, and its successor has finished loading."""
    return not alive([stub]) and f"{name}: reloaded" in server.output


@contextlib.contextmanager
def starting(*arguments):
    """Yields a server that answers HTTP, and need not have loaded its models."""
    port = free_port()
    server = Server(*arguments, "--port", port)
    server.url = f"http://127.0.0.1:{port}"
    server.http = httpx.Client(
        base_url=server.url, headers={"authorization": f"Bearer {KEY}"}, timeout=60
    )
    try:
        eventually(lambda: "Starting Triton" in server.output, 60)
        yield server
    finally:
        server.__exit__()


def test_a_load_that_hangs_holds_up_nothing_and_can_be_called_off(tmp_path):
    write_python_model(tmp_path / "a", hanging=[1], stage="import")
    write_python_model(tmp_path / "b", versions=[1, 2], hanging=[2])
    write_rollout(tmp_path, "b", live=1)
    write_python_model(tmp_path / "c")
    write_model(tmp_path / "m", {"model": MODEL}, "synthetic")
    flags = (*EXPLICIT, "--load-model", "a", "--load-model", "b", "--engine-timeout", 2)
    with ThreadPoolExecutor() as pool, starting("--model-repository", tmp_path, *flags) as server:
        eventually(lambda: server.http.get("/v2/models/b/ready").is_success, 60)
        assert not server.is_ready()
        admin(server, "load", "c").raise_for_status()

        (frozen,) = stubs(server, "c")
        frozen.suspend()

        assert versions(server, "a", "loading") == {1: 1}
        admin(server, "unload", "a").raise_for_status()
        eventually(server.is_ready)
        assert "a: its load was called off" in server.output
        assert stubs(server, "a") == []

        load = pool.submit(admin, server, "load", "m")
        engine = eventually(lambda: running(server, ENGINE))[0]
        engine.suspend()
        admin(server, "unload", "m").raise_for_status()
        assert "called off" in error_reply(load.result(), 503).message
        assert not alive([engine])

        (crashed,) = stubs(server, "b")
        promotion = pool.submit(admin, server, "promote", "b", steps=[])
        eventually(lambda: versions(server, "b", "loading"))
        crashed.kill()
        assert "rolled back" in error_reply(promotion.result(), 409).message
        eventually(lambda: is_replaced(server, "b", crashed), 60)
        assert versions(server, "b") == {1: 1}
        eventually(lambda: is_replaced(server, "c", frozen), 60)
        assert "Traceback" not in server.output


def test_a_remote_load_ends_at_its_deadline_while_rollouts_are_mended(tmp_path):
    for name in ("missed", "undone"):
        write_python_model(tmp_path / name, versions=[1, 2])
        write_rollout(tmp_path, name, live=1)
    write_python_model(tmp_path / "slow", versions=[1, 2], hanging=[2])
    write_rollout(tmp_path, "slow", live=1)
    write_python_model(tmp_path / "stuck", hanging=[1])
    port, repository = free_port(), ("--model-repository", tmp_path)
    loads = [f"--load-model={name}" for name in ("missed", "slow", "undone")]
    with (
        ThreadPoolExecutor() as pool,
        Replica(*repository, *EXPLICIT, *loads, "--grpc-port", port) as replica,
        Server(*repository, "--load-timeout", 10, f"--triton-url=127.0.0.1:{port}") as server,
    ):
        write_rollout(tmp_path, "missed", live=2, previous=1)
        # A frontend has died after rolling this replica from version 2 to its candidate.
        write_rollout(tmp_path, "undone", live=2, candidate=1, share=1, until=1)
        load = pool.submit(admin, server, "load", "stuck")
        promotion = pool.submit(admin, server, "promote", "slow")

        eventually(lambda: versions(server, "slow", "loading"))
        admin(server, "rollback", "slow").raise_for_status()
        assert "called off" in error_reply(promotion.result(), 409).message
        assert "--load-timeout" in error_reply(load.result(), 503).message
        assert stubs(replica, "slow", 2) + stubs(replica, "stuck") == []

        eventually(lambda: versions(server, "missed") == versions(server, "undone") == {2: 1}, 60)
        eventually(lambda: read_rollout(tmp_path, "undone")["candidate"] is None)
        assert server.http.get("/v2/models/missed/ready").is_success

        # Mending must not undo an operator's choice.
        admin(server, "unload", "missed").raise_for_status()
        admin(server, "load", "missed", version=1).raise_for_status()
        assert read_rollout(tmp_path, "missed")["live"] == 1
        assert "Traceback" not in server.output + replica.output
    assert list(tmp_path.glob(".*")) == []


def test_a_closing_terminal_cuts_no_stream_and_engines_still_restart():
    port, (terminal, its_end) = free_port(), pty.openpty()
    flags = ("--port", port, "--api-key", KEY, "--workers", 2, "--engine-timeout", 3)
    server = Server.__new__(Server)
    server.url = f"http://127.0.0.1:{port}"
    server.http = httpx.Client(base_url=server.url, headers={"authorization": f"Bearer {KEY}"})
    server.process = subprocess.Popen(
        [LLMSERVE, "serve", *SYNTHETIC, *map(str, flags)],
        env=clean_environment(),
        preexec_fn=lambda: os.login_tty(its_end),
    )
    os.close(its_end)
    try:
        shown = b""
        while b"curl" not in shown:
            shown += os.read(terminal, 4096)
        processes = [psutil.Process(server.process.pid), *server.descendants()]
        with Crowd(server, 8, max_tokens=60) as crowd:
            os.close(terminal)
            os.killpg(server.process.pid, signal.SIGHUP)
            for process in processes:  # A service manager signals them all.
                process.send_signal(signal.SIGHUP)
        assert all(ending.is_complete for ending in crowd.endings)
        assert alive(processes) == processes

        server.find(ENGINE).kill()
        eventually(lambda: not server.is_ready())
        eventually(server.is_ready, 60)

        stub, engine = server.find(STUB), server.find(ENGINE)
        with Crowd(server, 8) as crowd:
            stub.suspend()
        assert {ending.error["code"] for ending in crowd.endings} == {"model_unavailable"}
        eventually(lambda: not alive([stub, engine]))
        eventually(lambda: server.chat(max_tokens=1).is_success, 60)
        server.process.terminate()
        assert server.process.wait(30) == 0
    finally:
        server.process.kill()

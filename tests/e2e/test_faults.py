"""Kills or freezes each process under 64 live streams. benchmarks/operations.py times the same."""

import os

import pytest

from llmserve.triton.installation import install_bundled
from tests.e2e.crowd import Crowd
from tests.e2e.harness import MODEL, SYNTHETIC, Server, alive, eventually, write_model
from tests.replies import chat_reply, error_reply

ENGINE, STUB = "llmserve.worker", "triton_python_backend_stub"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("faults")
    for name in ("m", "bystander"):
        write_model(repository / name, {"model": MODEL, "step_ms": 50}, "synthetic")
    with Server("--model-repository", repository, "--required-model", "m") as server:
        yield server


def assert_all_failed(crowd):
    assert len(crowd.endings) == 64
    assert {ending.error["code"] for ending in crowd.endings} == {"model_unavailable"}


def recovers(server, model="m"):
    def works():
        status = server.chat(model=model, max_tokens=1).status_code
        assert status in (200, 503)
        return status == 200

    return eventually(works, 60) and eventually(server.is_ready)


@pytest.mark.parametrize("part", [ENGINE, STUB])
def test_a_killed_process_fails_its_streams_spares_the_rest_and_comes_back(server, part):
    engine = server.part_of("m", ENGINE)
    with Crowd(server, 2, model="bystander", repeat=True, max_tokens=20) as others:
        with Crowd(server, 64) as crowd:
            server.part_of("m", part).kill()
        assert_all_failed(crowd)
        assert not server.is_ready()  # It is required.
        assert server.http.get("/health/live").is_success
        assert recovers(server)
    assert all(ending.is_complete for ending in others.endings)
    eventually(lambda: not alive([engine]))
    assert server.metric("llmserve_metrics_source_up", source="engines") == 1


def test_a_killed_triton_comes_back_with_its_models(server):
    before = server.descendants()
    with Crowd(server, 64) as crowd:
        server.find("bin/tritonserver").kill()
    assert_all_failed(crowd)
    assert server.http.get("/health/live").is_success
    assert recovers(server)
    assert recovers(server, "bystander")
    assert alive(before) == []
    assert server.metric("llmserve_metrics_source_up") == 2


def test_a_frozen_engine_is_replaced_and_sigterm_then_drains():
    with Server(*SYNTHETIC, "--engine-timeout", 2, "--drain-seconds", 4) as server:
        engine = server.find(ENGINE)
        with Crowd(server, 64) as crowd:
            engine.suspend()
        assert_all_failed(crowd)
        assert recovers(server)
        assert not alive([engine])

        left = server.leftovers()
        with Crowd(server, 2) as endless, Crowd(server, 64, max_tokens=100) as short:
            server.process.terminate()
            eventually(lambda: not server.is_ready())
            assert "shutting down" in error_reply(server.chat(), 503).message
        assert all(ending.is_complete for ending in short.endings)
        assert all("shutting down" in ending.error["message"] for ending in endless.endings)
        assert server.process.wait(30) == 0
        assert left() == []
        assert "Traceback" not in server.output


def test_liveness_fails_while_triton_cannot_be_started(tmp_path):
    bundled, broken = install_bundled(), tmp_path / "broken"
    (tmp_path / "bin").mkdir()
    (tmp_path / "backends").symlink_to(bundled.backends_dir)
    (tmp_path / "bin/tritonserver").write_text(
        f'#!/bin/sh\n[ -e {broken} ] && exit 1\nexec {bundled.executable} "$@"\n'
    )
    (tmp_path / "bin/tritonserver").chmod(0o755)
    path = f"{tmp_path / 'bin'}{os.pathsep}{bundled.environment['PATH']}"
    with Server(*SYNTHETIC, env=bundled.environment | {"PATH": path}) as server:
        chat_reply(server.chat(max_tokens=1))
        broken.touch()
        server.find("bin/tritonserver").kill()
        eventually(lambda: server.http.get("/health/live").status_code == 503)
        broken.unlink()
        assert recovers(server)
        eventually(lambda: server.http.get("/health/live").is_success)
        for seconds in ("0.5", "1", "2", "4"):
            assert f"restarting it in {seconds} s" in server.output

"""Runs two replicas and two frontends that share a repository.

The tests run in order: each starts from the state that the one before it left.
"""

import contextlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from llmserve.repository.rollout import pin_live_version
from tests.e2e.crowd import Crowd
from tests.e2e.harness import (
    MODEL,
    Replica,
    Server,
    eventually,
    free_port,
    llmserve,
    write_model,
)
from tests.replies import chat_reply, error_reply

ADMIN = "admin-key"
# Slow steps keep requests running for long enough, at little cost in CPU.
PACED = {"model": MODEL, "step_ms": 50}
SHORT_STEPS = ("--step", 50, "--step-seconds", 1.5)


class Deployment:
    def __init__(self, repository, stack):
        self.repository, self._stack = repository, stack
        self.ports = [free_port(), free_port()]
        self.replicas = self._start_all(self._replica(port) for port in self.ports)
        flags = ["--model-repository", repository, "--admin-key", ADMIN]
        for port, replica in zip(self.ports, self.replicas, strict=True):
            flags += ["--triton-url", f"127.0.0.1:{port}", "--triton-metrics-url", replica.url]
        self.first, self.second = self._start_all(Server(*flags) for _ in range(2))

    def models(self, *arguments, status=0, at=None):
        access = ("--url", (at or self.first).url, "--admin-key", ADMIN)
        return llmserve("models", *arguments, *access, status=status)

    def described(self):
        headers = {"authorization": f"Bearer {ADMIN}"}
        return self.second.http.get("/admin/models", headers=headers).json()["data"][0]

    def loaded(self):
        versions = self.described()["versions"]
        counts = {v["version"]: [*v["replicas"].values()].count("ready") for v in versions}
        return {version: count for version, count in counts.items() if count}

    @contextlib.contextmanager
    def under_load(self):
        """Keeps both frontends busy during the block, and then checks that no request failed."""
        fields = {"repeat": True, "max_tokens": 16, "ignore_eos": True}
        with (
            Crowd(self.first, 12, **fields) as streamed,
            Crowd(self.second, 12, stream=False, **fields) as whole,
        ):
            yield streamed, whole
        assert [e for e in streamed.endings + whole.endings if not e.is_complete] == []

    def restart(self, number):
        (self.replicas[number],) = self._start_all([self._replica(self.ports[number])])

    def _replica(self, port):
        explicit = ("--model-control-mode", "explicit", "--load-model", "*")
        return Replica("--model-repository", self.repository, "--grpc-port", port, *explicit)

    def _start_all(self, servers):
        return [self._stack.enter_context(server) for server in list(servers)]


def add_version(repository, version, **arguments):
    pin_live_version(repository, "m")
    (repository / "m" / str(version)).mkdir()
    (repository / f"m/{version}/model.json").write_text(json.dumps(PACED | arguments))


def reply_text(server, model="m"):
    return chat_reply(server.chat(model=model)).choices[0].message.content


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    repository = tmp_path_factory.mktemp("shared")
    write_model(repository / "m", PACED | {"text": "one"}, "synthetic")
    add_version(repository, 2, text="two", max_model_len=512)
    with contextlib.ExitStack() as stack:
        yield Deployment(repository, stack)


def test_a_conversation_stays_on_one_replica_whichever_frontend_it_comes_by(both):
    def served():
        return [replica.metric("vllm:request_success_total") for replica in both.replicas]

    messages = [{"role": "user", "content": "Tell me about harbours. " * 20}]
    for turn in range(6):
        chat_reply((both.first, both.second)[turn % 2].chat(messages=messages))
        messages += [{"role": "assistant", "content": "one"}, {"role": "user", "content": "More"}]
    assert sorted(served()) == [0, 6]
    assert both.first.metric("vllm:request_success_total") == 6
    assert both.first.metric("llmserve_metrics_source_up", source="replica") == 2


def test_a_new_version_gets_no_traffic_until_it_is_promoted(both):
    assert both.loaded() == {1: 2}
    assert error_reply(both.first.http.post("/admin/models/m/promote"), 403)
    with both.under_load() as crowds:
        assert "has 50% of the traffic" in both.models("promote", "m", *SHORT_STEPS)
    for crowd in crowds:
        assert [crowd.endings[0].version, crowd.endings[-1].version] == ["1", "2"]
    assert [reply_text(both.first), reply_text(both.second)] == ["two", "two"]
    assert both.second.openai.models.retrieve("m").max_model_len == 512
    assert both.loaded() == {2: 2}


def test_a_rollback_from_the_other_frontend(both):
    with both.under_load():
        table = both.models("rollback", "m", at=both.second)
    assert [line.split()[:3] for line in table.splitlines()[-2:]] == [
        ["m", "1", "100%"],
        ["m", "2", "-"],
    ]
    assert [reply_text(both.first), reply_text(both.second)] == ["one", "one"]


def test_a_killed_replica_fails_only_streams_that_had_begun_and_is_readmitted(both):
    # The streams last four seconds, so nothing slow may come between their start and the kill.
    triton = both.replicas[0].find("bin/tritonserver")
    with (
        Crowd(both.first, 8, repeat=True, stream=False, max_tokens=8, ignore_eos=True) as whole,
        Crowd(both.first, 64, max_tokens=80, ignore_eos=True) as begun,
    ):
        triton.kill()
        both.replicas[0].process.kill()
        with Crowd(both.second, 32, max_tokens=5) as later:
            assert both.first.is_ready()
    assert all(ending.is_complete for ending in whole.endings + later.endings)
    cut = [ending.error["code"] for ending in begun.endings if not ending.is_complete]
    assert 16 < len(cut) < 48
    assert set(cut) == {"model_unavailable"}
    assert both.first.metric("llmserve_retries_total") > 0
    assert both.first.http.get("/health/live").is_success

    both.restart(0)
    assert both.loaded() == {1: 2}  # The choice has survived, though 2 is newer.
    # The other replica has every prefix, so this one gets only the overflow: about a third.
    more = Crowd(both.first, 32, repeat=True, max_tokens=16, ignore_eos=True)
    with both.under_load(), more:
        eventually(lambda: both.replicas[0].metric("vllm:num_requests_running") > 8)


def test_a_version_that_fails_under_traffic_is_rolled_back(both):
    with ThreadPoolExecutor() as pool:
        pace = ("--step", 50, "--step-seconds", 60)
        promotion = pool.submit(both.models, "promote", "m", *pace, status=1)
        eventually(lambda: both.described()["share"], 60)
        assert "already being" in both.models("promote", "m", status=1, at=both.second)
        with Crowd(
            both.first, 12, repeat=True, stream=False, max_tokens=8, ignore_eos=True
        ) as crowd:
            for replica in both.replicas:
                replica.part_of("m", "llmserve.worker", version=2).kill()
            assert "Version 2 was rolled back. It failed" in promotion.result()
    assert all(ending.is_complete for ending in crowd.endings)
    assert both.loaded() == {1: 2}


def test_a_version_that_cannot_load_changes_nothing(both):
    add_version(both.repository, 3, max_model_len=-1)
    assert "failed to load" in both.models("promote", "m", status=1)
    assert [reply_text(both.first), reply_text(both.second)] == ["one", "one"]
    assert both.described()["candidate"] is None


def test_cancelling_a_rolling_update_on_its_last_replica_fails_no_request(both):
    with both.under_load(), ThreadPoolExecutor() as pool:
        command = ("promote", "m", "--version", 2, "--strategy", "rolling", *SHORT_STEPS)
        promotion = pool.submit(both.models, *command, status=1)
        eventually(lambda: 1 not in both.loaded(), 60)
        both.models("rollback", "m", at=both.second)
        assert "called off" in promotion.result()
    assert both.loaded() == {1: 2}


def test_rolling_to_a_version_with_a_config_of_its_own(both):
    write_model(both.repository / "m@4", PACED | {"text": "four"}, "synthetic")
    shutil.move(both.repository / "m@4/1", both.repository / "m@4/4")
    max_copies = 0
    with both.under_load(), ThreadPoolExecutor() as pool:
        promotion = pool.submit(both.models, "promote", "m", "--strategy", "rolling", *SHORT_STEPS)
        while not promotion.done():
            max_copies = max(max_copies, sum(both.loaded().values()))
            wait([promotion], 0.3)
        promotion.result()
    assert max_copies == 2
    assert both.loaded() == {4: 2}
    assert [reply_text(both.first), reply_text(both.second)] == ["four", "four"]


def test_a_replica_drains_on_sigterm(both):
    left = both.replicas[1].leftovers()
    with both.under_load(), Crowd(both.first, 32, max_tokens=60, ignore_eos=True) as long:
        assert both.replicas[1].metric("vllm:num_requests_running") > 0
        both.replicas[1].process.terminate()
        eventually(lambda: not both.replicas[1].is_ready())
        assert both.replicas[1].process.wait(30) == 0
    assert all(ending.is_complete for ending in long.endings)
    assert left() == []

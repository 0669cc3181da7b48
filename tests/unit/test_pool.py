"""Choosing among replicas, and what happens when one fails."""

import asyncio
import socket

import pytest

from llmserve import backoff
from llmserve.control.fleet import Fleet
from llmserve.control.loader import ModelLoader
from llmserve.protocol.delta import Delta, failed
from llmserve.protocol.tasks import Generate
from llmserve.repository.profiles import Profiles
from llmserve.repository.rollout import Rollout
from llmserve.routing import balancer, pool
from llmserve.routing.balancer import BalancerOptions
from llmserve.routing.registry import ModelRegistry
from llmserve.routing.text_model import PromptOptions
from llmserve.runtime.remote_triton import RemoteReplicas
from llmserve.runtime.settings import Settings
from llmserve.worker.engines.stall import StallDetector
from tests.replies import chat_reply, error_reply
from tests.unit.toys import END, ScriptedBackend, routes_to, served, toy_card


class Silent:
    """Holds its requests until it is told what to do with them."""

    card, healthy = toy_card(), True

    def __init__(self):
        self.emits = []

    def start(self, _, emit):
        self.emits.append(emit)
        return lambda: None

    def fail_all(self, reason):
        while self.emits:
            self.emits.pop()(failed("unavailable", reason))

    async def is_ready(self):
        return self.healthy


def pool_of(count, balancing=None):
    backends = [Silent() for _ in range(count)]
    model = served(*backends, balancing=balancing)

    def send(prompt, *, finish=True):
        before = [len(backend.emits) for backend in backends]
        model.start(Generate(prompt, 1), lambda _: None)
        chosen = next(n for n, backend in enumerate(backends) if len(backend.emits) > before[n])
        if finish:
            backends[chosen].emits.pop()(Delta([1], "length"))
        return chosen

    return model, backends, send


async def test_a_shared_prefix_goes_where_it_is_cached_until_that_is_much_busier():
    _, _, send = pool_of(4)
    homes = [send([n] * 64 + [0]) for n in range(1, 41)]
    assert set(homes) == {0, 1, 2, 3}
    assert [send([n] * 64 + [7] * 99) for n in range(1, 41)] == homes
    burst = [send([1] * 64 + [n], finish=False) for n in range(40)]
    assert burst[:5] == [homes[0]] * 5
    assert min(map(burst.count, range(4))) >= 5


async def test_a_failing_replica_is_ejected_and_readmitted(monkeypatch):
    monkeypatch.setattr(pool, "_PROBE_SECONDS", 0.001)
    monkeypatch.setattr(backoff, "_FIRST_SECONDS", 0)
    _, backends, send = pool_of(2, BalancerOptions("round-robin"))
    assert send([1], finish=False) == 0
    backends[0].healthy = False
    backends[0].fail_all("Gone.")
    await asyncio.sleep(0.01)
    assert {send([1]) for _ in range(4)} == {1}
    backends[0].healthy = True
    await asyncio.sleep(0.01)
    assert {send([1]) for _ in range(4)} == {0, 1}


async def test_a_replica_that_says_nothing_is_given_up_on(monkeypatch):
    monkeypatch.setattr(balancer, "_TICK_SECONDS", 0.001)
    model, _, _ = pool_of(1, BalancerOptions(stall_seconds=0.01))
    heard = asyncio.Queue()
    model.start(Generate([1], 1), heard.put_nowait)
    assert "stopped answering" in (await asyncio.wait_for(heard.get(), 5)).failure.message


def test_an_engine_stalls_even_if_its_clients_keep_giving_up():
    watch = StallDetector(engine := Silent(), 10)
    watch.tick(100)
    watch.start(None, lambda _: None)
    watch.tick(9)
    engine.emits.pop()(Delta([END], "stop"))
    for is_healthy in (True, False):
        cancel = watch.start(None, lambda _: None)
        watch.tick(9)
        cancel()
        assert watch.healthy is is_healthy


@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_moves_only_while_its_client_has_seen_nothing(api, stream):
    broken, sound = ScriptedBackend(), ScriptedBackend()
    broken.ending, sound.replies = failed("unavailable", "Gone."), ["Fine"]
    model = served(broken, sound, balancing=BalancerOptions("round-robin"))
    api.registry.table = routes_to(model)
    response = await api.chat(stream=stream)
    if stream:
        assert '"Gone."' in response.text.split("\n\n")[-2]
        assert sound.requests == []
    else:
        assert chat_reply(response).choices[0].message.content == "Fine"


async def test_a_candidates_failure_falls_back_but_a_pinned_versions_does_not(api):
    new = ScriptedBackend()
    new.ending = failed("failed", "No.")
    rollout = Rollout(live=1, candidate=2, share=1, until=1)
    api.registry.table = routes_to(served(api.backend), served(new, version=2), rollout=rollout)
    assert (await api.chat()).headers["x-model-version"] == "1"
    assert len(new.requests) == 1
    error_reply(await api.chat(model="toy@2"), 500)


async def test_a_name_is_followed_to_each_of_its_addresses(monkeypatch):
    def found(host, port, **_):
        if not addresses:
            raise socket.gaierror
        return [(0, 0, 0, "", (address, port)) for address in addresses]

    monkeypatch.setattr(socket, "getaddrinfo", found)
    fleet = Fleet(ModelRegistry(), ModelLoader(Profiles(), PromptOptions(), BalancerOptions()))
    settings = Settings(triton_url="replicas:1", triton_metrics_url="replicas:2")
    remote, addresses = RemoteReplicas(settings, fleet), ["127.0.0.2", "127.0.0.3", "::1"]
    async with remote.watching():  # The fleet is not following, so nothing is connected to.
        assert sorted(fleet.replicas) == ["127.0.0.2:1", "127.0.0.3:1"]
        assert all(each.replica.metrics for each in fleet.replicas.values())
        for addresses in (["127.0.0.3", "127.0.0.4"], []):  # noqa: B007
            await remote.update()
            await asyncio.sleep(0)
            assert sorted(fleet.replicas) == ["127.0.0.3:1", "127.0.0.4:1"]

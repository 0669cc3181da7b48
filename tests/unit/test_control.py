"""Tests the parts of control that real Triton cannot be made to show on one machine."""

import asyncio
import errno
import fcntl
import os
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from tritonclient.grpc.model_config_pb2 import ModelConfig

from llmserve.control import loader, mending, watchdog
from llmserve.control.flags import Flags
from llmserve.control.fleet import Fleet
from llmserve.control.loader import ModelLoader, Replica
from llmserve.control.loads import Loads
from llmserve.control.model_control import ModelControl
from llmserve.control.supervisor import Supervisor
from llmserve.repository import locking
from llmserve.repository.profiles import Profiles
from llmserve.repository.rollout import Rollout, read_rollout, update_rollout
from llmserve.routing.balancer import BalancerOptions
from llmserve.routing.registry import ModelRegistry
from llmserve.routing.text_model import PromptOptions
from llmserve.triton.base import ModelState, ModelVersion
from llmserve.triton.errors import TritonError
from llmserve.triton.launch import Launch
from tests.unit.toys import toy_card


def refuse_flock(*_):
    raise OSError(errno.ENOLCK, "No locks available")


@pytest.mark.parametrize("flock", [refuse_flock, lambda *_: None], ids=["refused", "per-host"])
def test_no_update_of_a_rollout_is_lost_where_flock_does_not_work(tmp_path, monkeypatch, flock):
    def increment(found):
        time.sleep(0.01)
        return Rollout(live=found.live + 1 if found else 1)

    monkeypatch.setattr(fcntl, "flock", flock)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: update_rollout(tmp_path, "m", increment), range(16)))
    assert read_rollout(tmp_path, "m").live == 16
    assert [path.name for path in tmp_path.iterdir()] == ["m.rollout.json"]


def test_the_lock_of_a_dead_process_is_broken(tmp_path, monkeypatch):
    monkeypatch.setattr(locking, "_ABANDONED_SECONDS", 0.05)
    (tmp_path / ".llmserve.lock").touch()
    assert update_rollout(tmp_path, "m", lambda _: Rollout(live=1)).live == 1


async def test_the_flag_of_a_dead_process_lapses(tmp_path):
    flags = Flags([tmp_path / "missing", tmp_path])
    (tmp_path / ".m@2.unload").touch()
    assert await flags.is_raised("unload", "m", 1, 2)
    assert not await flags.is_raised("unload", "m", 1)
    os.utime(tmp_path / ".m@2.unload", (0, time.time() - 60))
    assert not await flags.is_raised("unload", "m", 2)


async def test_replicas_that_are_probed_together_build_one_model(monkeypatch):
    async def connect(*_):
        return SimpleNamespace(card=card)

    card, built = toy_card(), []
    models = ModelLoader(Profiles(), PromptOptions(), BalancerOptions())
    build = models._build
    monkeypatch.setattr(loader, "connect", connect)
    monkeypatch.setattr(models, "_build", lambda *given: built.append(1) or build(*given))
    loaded = SimpleNamespace(model=ModelVersion("m", "1"), signature=SimpleNamespace(parameters={}))
    parts = SimpleNamespace(others=(), cores=())
    joins = (models.join_as_text_model(Replica(name, None), loaded, parts) for name in "abc")
    assert len({membership.model for membership in await asyncio.gather(*joins)}) == 1
    assert len(built) == 1


def test_a_stub_is_frozen_once_its_pulse_has_stopped(tmp_path, monkeypatch):
    ended, launch = [], Launch(tmp_path, tmp_path, tmp_path, stall_seconds=2)
    monkeypatch.setattr(watchdog, "end_stub", ended.append)
    monkeypatch.setattr(watchdog, "is_stopped", lambda _: False)
    launch.engines_dir.mkdir()
    for pid in (1, 2):  # The third is another backend's, which has no pulse.
        (launch.engines_dir / f"{pid}.pulse").touch()
    dog = watchdog.Watchdog(launch, Flags())
    for second in range(4):
        os.utime(launch.engines_dir / "1.pulse", (second, second))
        dog.kill_frozen(dict.fromkeys((1, 2, 3), ModelVersion("m", "1")))
    assert ended == [2]


class FakeTriton:
    """Holds the versions of one tensor model, and records each set of them that it has had."""

    def __init__(self, *versions):
        self.history, self.is_away = [set(versions)], False

    async def index(self):
        if self.is_away:
            raise TritonError("away")
        states = {True: ("READY", ""), False: ("UNAVAILABLE", "unloaded")}
        return [ModelState("m", str(v), *states[v in self.history[-1]]) for v in (1, 2, 3)]

    async def config(self, _):
        return ModelConfig(name="m", backend="python", input=[{"name": "x", "data_type": 11}])

    async def is_ready(self, _):
        return True

    async def load(self, _, config):
        self.history.append(set(config.version_policy.specific.versions))

    async def unload(self, _):
        self.history.append(set())


def write_versions(repository, config=""):
    for version in "123":
        (repository / "m" / version).mkdir(parents=True)
    (repository / "m/config.pbtxt").write_text(config)


async def test_the_versions_of_an_engine_load_one_at_a_time_on_a_gpu(tmp_path):
    write_versions(tmp_path, 'backend: "llmserve" version_policy { all {} }')
    await Loads(tmp_path, may_use_gpus=True).load(triton := FakeTriton(), "m", None)
    assert triton.history == [set(), {1}, {1, 2}, {1, 2, 3}]


async def test_a_load_that_the_watchdog_ends_first_is_still_reported_as_called_off(tmp_path):
    async def load(*_, **__):
        (tmp_path / ".m.unload").touch()
        raise TritonError("KeyboardInterrupt: <EMPTY MESSAGE>")

    write_versions(tmp_path)
    triton = FakeTriton()
    triton.load = load
    errors = await Loads(tmp_path, Flags([tmp_path])).load_all(triton, {"m": None})
    assert errors == {"m": "its load was called off"}


async def test_a_triton_that_dies_before_its_first_poll_gets_its_models_back(tmp_path):
    async def restart():
        process.exit_error = None
        triton.history.append(set())

    write_versions(tmp_path)
    triton, process = FakeTriton(), SimpleNamespace(exit_error=TritonError("died"), restart=restart)
    launch = Launch(tmp_path, tmp_path, tmp_path, explicit_control=True)
    supervisor = Supervisor(triton, process, launch, Loads(tmp_path))
    assert await supervisor.load({"m": [2]}) == {}
    supervising = asyncio.create_task(supervisor.run())
    try:
        async with asyncio.timeout(10):
            while len(triton.history) < 4:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
    finally:
        supervising.cancel()
    assert triton.history == [set(), {2}, set(), {2}]


async def mend(repository, rollout, tritons):
    """Runs a mender for more polls than it needs, and returns the rollout that it leaves."""
    update_rollout(repository, "m", lambda _: rollout)
    models = ModelLoader(Profiles(repository=repository), PromptOptions(), BalancerOptions())
    fleet = Fleet(ModelRegistry(), models)
    for number, triton in enumerate(tritons):
        fleet.join(Replica(str(number), triton))
    mender = mending._Mender(ModelControl(fleet, lambda _: {}), "m")
    for _ in range(30):
        await fleet.refresh()
        await mender.poll(fleet.stored.rollouts["m"])
        await asyncio.gather(*mender._steps.values())
    fleet.close()
    return read_rollout(repository, "m")


@pytest.mark.parametrize(
    ("rollout", "before", "after"),
    [
        (Rollout(live=3, previous=2), [{1}, {3}], [{3}, {3}]),
        (Rollout(live=2, previous=1, candidate=1), [{1, 2}, {2}], [{2}, {2}]),
        (Rollout(live=1, candidate=2, share=0.5), [{2}, set(), {1}], [{1}, {1}, {1}]),
        (Rollout(live=2, previous=1), [{1, 2}, {2, 3}], [{1, 2}, {2, 3}]),
        (Rollout(live=1), [set(), {1}], [set(), {1}]),
        (Rollout(live=1, candidate=2), [set(), set()], [set(), set()]),
    ],
    ids=["missed", "not-retired", "half-rolled", "loaded-by-hand", "unloaded", "unloaded-on-all"],
)
async def test_a_rollout_is_finished_and_an_operators_choice_is_kept(
    tmp_path, rollout, before, after
):
    write_versions(tmp_path)
    tritons = [FakeTriton(*versions) for versions in before]
    assert await mend(tmp_path, rollout, tritons) == rollout.without_candidate()
    assert [triton.history[-1] for triton in tritons] == after


async def test_nothing_is_mended_during_a_promotion_or_against_a_policy(tmp_path):
    write_versions(tmp_path, "version_policy { specific { versions: 2 } }")
    triton, under_way = FakeTriton(2, 3), Rollout(live=1, candidate=3, until=time.time() + 600)
    assert await mend(tmp_path, under_way, [triton]) == under_way
    assert triton.history == [{2, 3}]
    await mend(tmp_path, under_way.expired(), [triton])
    assert triton.history == [{2, 3}, {1, 2, 3}, {1, 2}]


async def test_a_leftover_is_remembered_for_a_replica_that_is_away(tmp_path):
    write_versions(tmp_path)
    (away := FakeTriton(1, 2)).is_away = True
    rollout = Rollout(live=1, candidate=2)
    assert await mend(tmp_path, rollout, [FakeTriton(1), away]) == rollout


async def test_versions_that_do_not_share_a_gpu_are_swapped_with_no_outage(tmp_path, monkeypatch):
    async def unload(_):
        assert sum(bool(triton.history[-1]) for triton in tritons) == 2
        await FakeTriton.unload(tritons[len(unloads)], "m")
        unloads.append(1)

    write_versions(tmp_path)
    monkeypatch.setattr(mending._Mender, "_is_on_gpu", lambda _: True)
    tritons, unloads = [FakeTriton(2), FakeTriton(2)], []
    for triton in tritons:
        triton.unload = unload
    await mend(tmp_path, Rollout(live=1, candidate=2, share=1), tritons)
    assert [triton.history for triton in tritons] == [[{2}, set(), {1}]] * 2

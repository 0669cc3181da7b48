"""Runs the admin routes, the fleet and the engines' followers together, without Triton."""

import asyncio
import itertools
from types import SimpleNamespace

import httpx
import msgspec
import pytest
from fastapi import FastAPI
from tritonclient.grpc.model_config_pb2 import ModelConfig

from llmserve.api.admin import admin_routes
from llmserve.backends.steps import StepBackend
from llmserve.control import adapters, discovery, loader
from llmserve.control.fleet import Fleet
from llmserve.control.loader import ModelLoader, Replica
from llmserve.control.model_control import ModelControl
from llmserve.protocol.errors import (
    Conflict,
    InvalidRequest,
    ModelNotFound,
    Unavailable,
    Unsupported,
)
from llmserve.protocol.tasks import Generate, Sampling
from llmserve.repository.profiles import Profiles
from llmserve.routing.balancer import BalancerOptions
from llmserve.routing.registry import ModelRegistry
from llmserve.routing.text_model import PromptOptions
from llmserve.triton.base import ModelState
from llmserve.worker.adapters import follower
from llmserve.worker.spec import LoadError, ModelSpec
from tests.unit.conftest import Api
from tests.unit.toys import toy_card


class Engine:
    """Holds each adapter's weights as text, and runs every task until it is cancelled."""

    def __init__(self, name):
        self.card = toy_card(names=[name], adapters=(f"{name}-packaged",))
        self.weights = {f"{name}-packaged": "packaged"}
        self.ran = []
        self.is_full = False

    async def add(self, id_, folder):
        if self.is_full:
            raise LoadError("it is full")
        self.weights[id_] = (folder / "adapter_model.safetensors").read_text()

    async def remove(self, id_):
        del self.weights[id_]

    def start(self, task, emit):
        self.ran.append(self.weights[task.adapter])
        return lambda: None

    def close(self):
        pass


class Triton:
    """Has two instances of each model, and gives every message to the first."""

    def __init__(self):
        self.instances = {}

    async def index(self):
        return [ModelState(name, "1", "READY", "") for name in self.instances]

    async def config(self, model):
        return ModelConfig(name=model.name)


class Deployment:
    def __init__(self, folder):
        self.folder, self.engines, self.followers = folder, [], []
        self.fleet = self.frontend()
        app = FastAPI()
        app.include_router(admin_routes(ModelControl(self.fleet, lambda _: {})))
        self.http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")
        self._numbers = itertools.count()

    def frontend(self, separator=None):
        profiles = Profiles(repository=self.folder)
        models = ModelLoader(profiles, PromptOptions(), BalancerOptions("round-robin"))
        return Fleet(ModelRegistry(), models, separator)

    async def add_replica(self, *models):
        triton, name = Triton(), f"replica{next(self._numbers)}"
        (sockets := self.folder / f".{name}").mkdir()
        for model, number in itertools.product(models, "12"):
            self.engines.append(engine := Engine(model))
            paths = self.folder / model / "1", sockets / f"{model}{number}.adapters"
            self.followers.append(instance := follower.AdapterFollower(engine, engine, *paths))
            triton.instances.setdefault(model, []).append(instance)
            await instance.follow()
        self.fleet.join(replica := Replica(name, triton))
        await self.fleet.refresh()
        return replica

    def write(self, weights):
        (folder := self.folder / ".adapter").mkdir(exist_ok=True)
        (folder / "adapter_config.json").write_text("{}")
        (folder / "adapter_model.safetensors").write_text(weights)
        return str(folder)

    async def load(self, name, weights="first", **fields):
        body = {"lora_name": name, "lora_path": self.write(weights)} | fields
        return await self.http.post("/v1/load_lora_adapter", json=body)

    async def unload(self, name, **fields):
        return await self.http.post("/v1/unload_lora_adapter", json={"lora_name": name} | fields)

    def run(self, name):
        model = self.fleet.registry.get(name)
        return model.start(Generate([1], 1, Sampling(), adapter=model.adapter), lambda _: None)

    @property
    def listed(self):
        return list(self.fleet.registry.table.listed)

    def holding(self, weights):
        return sum(weights in engine.weights.values() for engine in self.engines)


@pytest.fixture
async def deployment(tmp_path, monkeypatch):
    async def connect(triton, loaded, *_):
        first = triton.instances[loaded.model.name][0]
        backend = StepBackend(triton, loaded.model, msgspec.msgpack.encode(first.card))
        backend.start = first.start
        return backend

    async def adapter_reports(triton, model):
        return triton.instances[model.name][0].reports()

    monkeypatch.setattr(loader, "connect", connect)
    monkeypatch.setattr(loader, "release_free_memory", lambda: None)
    monkeypatch.setattr(discovery, "generates_text", lambda _: True)
    monkeypatch.setattr(StepBackend, "adapter_reports", adapter_reports)
    for module, name in [
        *((adapters, name) for name in ("_POLL_SECONDS", "_SETTLE_SECONDS")),
        *((follower, name) for name in ("_POLL_SECONDS", "_LINGER_SECONDS", "_RETRY_SECONDS")),
    ]:
        monkeypatch.setattr(module, name, 0.01)
    deployment = Deployment(tmp_path)
    yield deployment
    deployment.fleet.close()
    for instance in deployment.followers:
        instance.close()


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def test_every_instance_replica_and_frontend_follows_even_if_it_joins_later(deployment):
    replica = await deployment.add_replica("m")
    await deployment.add_replica("m")
    model = deployment.fleet.registry.get("m")
    await deployment.load("poet")
    assert (deployment.holding("first"), deployment.listed) == (4, ["m", "m-packaged", "poet"])
    assert deployment.fleet.registry.get("m") is model

    await deployment.add_replica("m")
    assert deployment.holding("first") == 6
    (entry,) = (await deployment.http.get("/admin/models")).json()["data"][0]["versions"]
    assert entry["adapters"]["poet"] == ["replica0", "replica1", "replica2"]

    other = deployment.frontend(separator=":")
    other.join(replica)
    await other.refresh()
    assert list(other.registry.table.listed) == ["m", "m:m-packaged", "m:poet"]
    other.close()


async def test_an_adapter_that_one_instance_refuses_is_loaded_nowhere(deployment):
    await deployment.add_replica("m")
    await deployment.add_replica("m")
    await deployment.load("poet")
    deployment.engines[-1].is_full = True
    with pytest.raises(InvalidRequest, match="on replica1: it is full"):
        await deployment.load("poet", "second", load_inplace=True)
    await until(lambda: not deployment.holding("second"))
    deployment.run("poet")
    assert [weights for engine in deployment.engines for weights in engine.ran] == ["first"]


async def test_a_replica_that_finds_other_files_gets_no_requests_until_they_are_back(deployment):
    await deployment.add_replica("m")
    await deployment.load("poet")
    deployment.write("changed")
    await deployment.add_replica("m")
    for _ in range(4):
        deployment.run("poet")
    assert (deployment.engines[0].ran, deployment.holding("changed")) == (["first"] * 4, 0)
    deployment.write("first")
    await until(lambda: deployment.holding("first") == 4)


async def test_a_running_task_keeps_its_weights_through_a_replacement_and_an_unload(deployment):
    await deployment.add_replica("m")
    await deployment.load("poet")
    cancel = deployment.run("poet")
    await deployment.load("poet", "second", load_inplace=True)
    deployment.run("poet")()
    assert deployment.engines[0].ran == ["first", "second"]
    reply = await deployment.unload("poet")
    assert reply.text == "Success: LoRA adapter 'poet' removed successfully."
    await until(lambda: not deployment.holding("second"))
    assert (deployment.holding("first"), deployment.listed) == (1, ["m", "m-packaged"])
    cancel()
    await until(lambda: not deployment.holding("first"))
    await until(lambda: not list(deployment.folder.glob(".replica0/*.adapters/*")))


async def test_a_packaged_adapter_unloads_and_a_broken_list_changes_nothing(deployment):
    await deployment.add_replica("m")
    await deployment.unload("m-packaged")
    assert deployment.listed == ["m"]
    with pytest.raises(ModelNotFound, match="cannot be found"):
        await deployment.unload("m-packaged")
    (deployment.folder / "m.1.adapters.json").write_text("{")
    with pytest.raises(Conflict, match=r"cannot read m\.1\.adapters\.json"):
        await deployment.load("poet")
    await asyncio.sleep(0.05)
    deltas = []
    task = Generate([1], 1, Sampling(), adapter="m-packaged")  # An older frontend still lists it.
    deployment.followers[0].start(task, deltas.append)
    await until(lambda: deltas)
    assert deltas[0].failure.kind == "invalid"


async def test_of_two_loads_under_one_name_one_wins(deployment):
    await deployment.add_replica("m")
    results = await asyncio.gather(*map(deployment.load, ["a", "a", "b"]), return_exceptions=True)
    assert sum(isinstance(result, InvalidRequest) for result in results) == 1
    assert sorted(deployment.listed) == ["a", "b", "m", "m-packaged"]


async def test_names_and_fields_that_are_refused(deployment):
    await deployment.add_replica("m", "n")
    for name, fields, error, words in [
        ("poet", {}, InvalidRequest, "one of: m, n"),
        ("poet", {"model": "x"}, ModelNotFound, "does not exist"),
        ("poet", {"model": "m", "version": 2}, ModelNotFound, "not loaded"),
        ("poet", {"model": "m-packaged"}, InvalidRequest, "itself an adapter"),
        ("m", {"model": "m"}, InvalidRequest, "belongs to"),
        ("n", {"model": "m", "load_inplace": True}, InvalidRequest, "belongs to"),
        ("n-packaged", {"model": "m"}, InvalidRequest, "belongs to"),
        ("m-packaged", {"model": "m"}, InvalidRequest, "already been loaded"),
        ("m@2", {"model": "m"}, InvalidRequest, "lora_name"),
        ("a\nb", {"model": "m"}, InvalidRequest, "lora_name"),
        ("", {"model": "m"}, InvalidRequest, "lora_name"),
        ("poet", {"model": "m", "lora_path": ""}, InvalidRequest, "lora_path"),
        ("poet", {"model": "m", "lora_path": "/no/such/folder"}, InvalidRequest, "neither"),
        ("poet", {"model": "m", "lora_path": str(deployment.folder)}, InvalidRequest, "has no"),
        ("poet", {"model": "m", "is_3d_lora_weight": True}, Unsupported, "is_3d"),
    ]:
        with pytest.raises(error, match=words):
            await deployment.load(name, **fields)
    assert not list(deployment.folder.glob("*.json"))


async def test_an_adapter_gives_way_to_a_model_that_comes_with_its_name(deployment):
    await deployment.add_replica("m")
    await deployment.load("z")
    await deployment.add_replica("z")
    assert deployment.fleet.registry.get("z").adapter is None
    assert deployment.listed == ["m", "m-packaged", "z", "z-packaged"]
    await deployment.unload("z")
    await until(lambda: not deployment.holding("first"))


async def test_a_replica_that_cannot_follow_is_not_left_out_in_silence(deployment):
    await deployment.add_replica("m")
    triton, engine = Triton(), Engine("m")
    triton.instances["m"] = [SimpleNamespace(card=engine.card, start=engine.start)]
    deployment.fleet.join(Replica("older", triton))
    await deployment.fleet.refresh()
    with pytest.raises(Conflict, match="on every replica"):
        await deployment.load("poet")


@pytest.mark.parametrize("path", ["/v1/load_lora_adapter", "/v1/unload_lora_adapter"])
async def test_the_routes_need_the_admin_key_and_the_repositorys_header(path):
    api = Api(keys=["user"], admin_keys=["admin"], restricted={"model-repository": ("h", "v")})
    for headers, status in [({"x-api-key": "user", "h": "v"}, 403), ({"x-api-key": "admin"}, 401)]:
        assert (await api.post(path, json={}, headers=headers)).status_code == status


def test_lora_can_be_enabled_without_an_adapter(tmp_path):
    (tmp_path / "model.json").write_text('{"model": "x", "enable_lora": true}')
    spec = ModelSpec.read("m", tmp_path)
    assert (spec.enable_lora, spec.adapters) == (True, {})


async def test_an_adapter_keeps_its_name_while_its_model_is_down(deployment):
    replica = await deployment.add_replica("a", "b")
    await deployment.load("poet", model="a")
    del replica.triton.instances["a"]
    await deployment.fleet.refresh()
    with pytest.raises(InvalidRequest, match="another model's adapter"):
        await deployment.load("poet", model="b")


async def test_a_model_that_is_down_is_not_replaced_by_an_adapter_of_its_name(deployment):
    await deployment.add_replica("a")
    await deployment.load("poet")
    replica = await deployment.add_replica("poet")
    replica.triton.instances.clear()
    await deployment.fleet.refresh()
    with pytest.raises(Unavailable):
        deployment.fleet.registry.get("poet")


async def test_an_unreadable_list_does_not_bring_replaced_weights_back(deployment):
    await deployment.add_replica("a")
    await deployment.load("a-packaged", "new", load_inplace=True)
    (deployment.folder / "a.1.adapters.json").write_text("{")
    await deployment.add_replica("a")
    for _ in range(4):
        deployment.run("a-packaged")
    assert [weights for engine in deployment.engines for weights in engine.ran] == ["new"] * 4

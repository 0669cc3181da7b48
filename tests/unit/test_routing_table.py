"""The routing table, built from plain values with no Triton."""

import pytest

from llmserve.backends.base import CannotServe
from llmserve.protocol.errors import InvalidRequest, ModelNotFound, Unavailable
from llmserve.repository.rollout import Rollout
from llmserve.routing.registry import ModelRegistry
from llmserve.routing.table import ReplicaState, RepositoryState, RoutingTable, build_routes
from llmserve.triton.base import ModelState
from tests.unit.toys import ScriptedBackend, loaded, served, toy_card

NOW = 100


def text(name, version=1, is_step=False, **card):
    model = served(ScriptedBackend(toy_card(**{"names": [name], **card})), version=version)
    return loaded(name, version, text=model, is_step=is_step)


def build(versions, index=(), previous=None, separator=None, **repository):
    replicas = [ReplicaState("replica", [ModelState(*row) for row in index], versions)]
    registry = ModelRegistry()
    registry.outage = None
    registry.table = build_routes(
        replicas, RepositoryState(**repository), previous or RoutingTable(), NOW, separator
    )
    return registry


@pytest.mark.parametrize("kind", ["text", "tensor"])
@pytest.mark.parametrize(
    ("rollout", "split"),
    [
        (None, (2, None, 0)),
        (Rollout(live=1), (1, None, 0)),
        (Rollout(live=1, candidate=2, share=0.1, until=NOW + 1), (1, 2, 0.1)),
        (Rollout(live=1, candidate=2, share=0.1, until=NOW), (1, None, 0)),
        (Rollout(live=7, candidate=2, share=1), (2, None, 0)),
    ],
)
def test_a_rollout_splits_text_and_tensor_models_alike(kind, rollout, split):
    version = text if kind == "text" else loaded
    registry = build(version("m", 1) | version("m", 2), rollouts={"m": rollout} if rollout else {})
    route = getattr(registry.table, kind)["m"]
    assert (route.live, route.candidate, route.canary_weight) == split
    assert route.pinned("1").pick().version == 1
    with pytest.raises(ModelNotFound, match="These are: 1, 2"):
        route.pinned("3")


def test_the_previous_version_serves_while_the_promoted_one_is_probed():
    rollouts = {"m": Rollout(live=2, previous=1)}
    assert build(text("m") | loaded("m", 2, text=None), rollouts=rollouts).get("m").version == 1
    registry = build(text("m"), rollouts=rollouts)
    with pytest.raises(Unavailable, match="its promoted version, 2, is not loaded"):
        registry.get("m")
    assert "lacks version 2" in registry.table.errors["m on replica"]


def test_every_name_of_a_model_leads_to_it():
    versions = text("folder", names=["org/m", "alias"], adapters=("sql",))
    registry = build(versions | text("step", is_step=True) | loaded("onnx"), separator=":")
    assert list(registry.table.listed) == ["org/m", "alias", "org/m:sql"]
    assert {registry.get(n).name for n in ("alias", "folder", "folder@1", "org/m@1")} == {"org/m"}
    assert registry.get("org/m:sql@1").adapter == "sql"
    assert registry.get("step").name == "step"
    assert registry.kserve_route("alias").family == "folder"
    assert list(registry.table.tensor) == ["onnx"]
    with pytest.raises(InvalidRequest, match="takes tensors"):
        registry.get("onnx")


def test_a_name_stays_with_the_model_that_had_it():
    first = text("z", names=["m"])
    registry = build(text("a", names=["m"]) | first, previous=build(first).table)
    assert registry.family_of("m") == "z"
    assert registry.table.errors == {"a": "another model is already served as 'm'"}
    assert registry.states() == {"a": False, "m": True}


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ({"versions": {}}, "its Triton has lost it"),
        ({"versions": {}, "index": [("folder", "1", "LOADING", "")]}, "it is loading"),
        ({"versions": {}, "index": [("folder", "1", "UNAVAILABLE", "/secret")]}, "log says why"),
        ({"versions": {}, "unloadable": {"folder": "/secret"}}, "log says why"),
        ({"versions": loaded("folder", error=OSError("/secret"))}, "log says why"),
        ({"versions": loaded("folder", error=CannotServe("it is odd"))}, "it is odd"),
        ({"versions": text("folder"), "rollout_errors": {"folder": "/secret"}}, "log says why"),
    ],
)
def test_a_model_that_should_be_there_is_unavailable_by_its_public_name(state, reason):
    registry = build(**state, previous=build(text("folder", names=["m"])).table)
    with pytest.raises(Unavailable, match=reason) as raised:
        registry.get("m")
    assert "secret" not in raised.value.message
    assert registry.states() == {"m": False}


def test_a_model_that_was_unloaded_on_purpose_does_not_exist():
    index = [("m", "1", "UNAVAILABLE", "unloaded")]
    registry = build({}, index, previous=build(text("m")).table)
    with pytest.raises(ModelNotFound):
        build({}, previous=registry.table).get("m")

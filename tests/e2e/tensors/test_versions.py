"""Tests the versions of tensor models. Version N of each model multiplies by N."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from tritonclient.utils import InferenceServerException

from tests.e2e.harness import Replica, Server, eventually, free_port
from tests.e2e.tensors.calls import factor
from tests.networks import package, write_multiplier

POLICIES = {
    "default": ([], [3]),
    "two": (["--version-policy", "latest:2"], [2, 3]),
    "all": (["--version-policy", "all"], [1, 2, 3]),
    "specific": (["--version-policy", "specific:1,3"], [1, 3]),
}


def add(repository, name, number, *flags, **shape):
    source = write_multiplier(repository.with_name("m.onnx"), number, **shape)
    package("onnx", source, repository, name, *flags)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("versions") / "models"
    for name, (flags, _) in POLICIES.items():
        for number in (1, 2, 3):
            add(repository, name, number, *flags)
    add(repository, "moving", 1)
    with Server("--model-repository", repository) as server:
        server.repository = repository
        yield server


def promoted_under_load(server, name):
    """Returns the promotion's response and the versions that answered during it, without fail."""
    with ThreadPoolExecutor() as pool:
        pace = {"steps": [50], "step_seconds": 1}
        outcome = pool.submit(server.http.post, f"/admin/models/{name}/promote", json=pace)
        seen = set()
        while not outcome.done():
            seen.add(factor(server, name))
        return outcome.result(), seen


@pytest.mark.parametrize("name", POLICIES)
def test_each_policy_serves_what_it_should(server, name):
    served = POLICIES[name][1]
    assert server.http.get(f"/v2/models/{name}").json()["versions"] == list(map(str, served))
    assert [factor(server, name, str(number)) for number in served] == served
    for number in {1, 2, 3, 4}.difference(served):
        with pytest.raises(InferenceServerException, match=r"404.*not loaded"):
            factor(server, name, str(number))


def test_without_a_version_it_is_the_latest_or_the_promoted_one(server):
    assert [factor(server, name) for name in POLICIES] == [3, 3, 1, 1]
    server.http.post(
        "/admin/models/all/promote", json={"version": 2, "steps": []}
    ).raise_for_status()
    assert [factor(server, "all", version) for version in ("", "1", "3")] == [2, 1, 3]


def test_a_promotion_fails_no_request_and_a_bad_one_is_undone(server):
    add(server.repository, "moving", 2, "--max-batch-size", 4)  # So it is another Triton model.
    outcome, seen = promoted_under_load(server, "moving")
    assert (outcome.json()["live"], seen) == (2, {1, 2})
    assert server.http.get("/v2/models/moving").json()["versions"] == ["2"]

    add(server.repository, "moving", 3, width=3)
    outcome, seen = promoted_under_load(server, "moving")
    assert (outcome.status_code, seen) == (409, {2})
    assert "rolled back" in outcome.text


def test_unloading_and_loading(server):
    server.http.post("/admin/models/default/unload").raise_for_status()
    assert server.http.get("/v2/models/default/ready").status_code == 404
    server.http.post("/admin/models/default/load").raise_for_status()
    assert factor(server, "default") == 3


def test_replicas_share_the_calls_and_cover_for_each_other(tmp_path):
    add(tmp_path / "models", "m", 1)
    ports = free_port(), free_port()
    urls = [f"--triton-url=127.0.0.1:{port}" for port in ports]
    first, second = (
        Replica("--model-repository", tmp_path / "models", "--grpc-port", p) for p in ports
    )
    with first, second, Server(*urls) as server:
        assert first.is_ready()
        assert [factor(server, "m") for _ in range(6)] == [1] * 6

        def counts():
            return [
                row["inference_count"]
                for row in server.http.get("/v2/models/m/stats").json()["model_stats"]
            ]

        eventually(lambda: counts() == [3, 3])
        first.find("bin/tritonserver").kill()
        assert [factor(server, "m") for _ in range(6)] == [1] * 6

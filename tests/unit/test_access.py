import pytest

from tests.replies import chat_reply, error_reply
from tests.unit.conftest import Api


@pytest.fixture
def api():
    return Api(keys=["first", "second"])


async def test_only_health_is_public(api):
    routes = api.app.openapi()["paths"]
    statuses = {
        path: (await api.request(method, path)).status_code
        for path, methods in [*routes.items(), ("/no/such/route", ["get"])]
        for method in methods
    }
    assert "/v1/chat/completions" in statuses
    assert {path for path, status in statuses.items() if status != 401} == {
        "/health/live",
        "/health/ready",
    }


@pytest.mark.parametrize("header", ["Bearer first", "bearer second"])
async def test_any_of_the_keys_opens_the_api(api, header):
    api.headers["authorization"] = header
    chat_reply(await api.chat())


@pytest.mark.parametrize(
    "header", [b"first", b"Bearer ", b"Bearer firs", b"Basic first", b"Bearer \xff"]
)
async def test_a_wrong_key(api, header):
    response = await api.get("/v1/models", headers={b"authorization": header})
    assert error_reply(response, 401).code == "invalid_api_key"


async def test_the_host_header_cannot_change_the_path(api):
    error_reply(await api.get("/v1/models", headers={"host": "localhost/health/live?"}), 401)


async def test_metrics_can_be_made_public():
    api = Api(keys=["key"], public_metrics=True)
    assert (await api.get("/metrics")).status_code == 200


async def test_readiness_follows_the_models(api):
    assert (await api.get("/health/ready")).status_code == 200
    api.backend.healthy = False
    error_reply(await api.get("/health/ready"), 503)
    assert (await api.get("/health/live")).status_code == 200

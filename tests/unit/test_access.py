import json
from urllib.parse import quote

import pytest

import llmserve
from llmserve.api.request_log import LogOptions
from tests.replies import chat_reply, error_reply
from tests.unit.conftest import Api


@pytest.fixture
def api():
    return Api(keys=["first", "second"])


def every_route(app):
    documented = app.openapi()["paths"]
    plain = {route.path: route.methods for route in app.routes if hasattr(route, "path")}
    return {(m.upper(), path) for path, methods in (plain | documented).items() for m in methods}


async def test_only_health_is_public(api):
    routes = every_route(api.app) | {("GET", "/no/such/route")}
    assert {("POST", "/admin/models/{name}/promote"), ("GET", "/openapi.json")} < routes
    opened = {
        path for method, path in routes if (await api.request(method, path)).status_code != 401
    }
    assert opened == {
        *("/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready"),
        *("/health", "/ping", "/version"),
        *("/docs", "/redoc", "/openapi.json"),
    }


@pytest.mark.parametrize(
    ("access", "headers", "is_allowed"),
    [
        ({"keys": ["k"], "admin_keys": ["a"]}, {"authorization": "Bearer a"}, True),
        ({"keys": ["k"], "admin_keys": ["a"]}, {"authorization": "Bearer k"}, False),
        ({"admin_keys": ["a"], "keyless_admin": True}, {}, False),
        ({"keys": ["k"]}, {"authorization": "Bearer k"}, False),
        ({"keyless_admin": True}, {}, True),
        ({"keyless_admin": True}, {"origin": "https://example.com"}, False),
    ],
)
async def test_who_may_manage_models(access, headers, is_allowed):
    api = Api(**access)
    routes = [r for r in every_route(api.app) if r[1].startswith("/admin") or "load" in r[1]]
    assert len(routes) == 9
    for method, path in routes:
        response = await api.request(method, path, headers=headers)
        assert (response.status_code != 403) is is_allowed


@pytest.mark.parametrize("origins", [[], ["https://app.example.com"]])
async def test_cors_is_off_unless_asked_for(origins):
    api = Api(keys=["key"], origins=origins)
    for origin in ("https://app.example.com", "https://example.com"):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        response = await api.options("/v1/chat/completions", headers=headers)
        assert ("access-control-allow-origin" in response.headers) is (origin in origins)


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


@pytest.mark.parametrize("keys", [[], ["key"]])
@pytest.mark.parametrize(("path", "error_type"), [("/v1/nothing", dict), ("/v2/nothing", str)])
async def test_an_error_has_the_format_of_its_paths_protocol(keys, path, error_type):
    response = await Api(keys=keys).get(path)
    assert response.status_code == (401 if keys else 404)
    assert isinstance(response.json()["error"], error_type)


@pytest.mark.parametrize(
    ("group", "paths"),
    [
        ("inference", {"/v1/completions", "/v2", "/v2/models/m/versions/1/infer"}),
        ("model-repository", {"/v1/models", "/v2/models/m/config", "/admin/models"}),
        ("metrics", {"/metrics", "/v2/models/stats", "/v2/models/m/stats"}),
        ("health", {"/health/ready", "/v2/health/ready", "/health", "/ping", "/version"}),
    ],
)
async def test_a_restriction_covers_its_group_in_every_protocol(group, paths):
    groups = ("inference", "model-repository", "metrics", "health")
    api = Api(restricted={name: ("x-group", name) for name in groups})
    for path in paths:  # No route takes PUT, so a request that is let in gets 405.
        assert (await api.put(path)).status_code == 401
        assert (await api.put(path, headers={"x-group": group})).status_code == 405
    assert (await api.get("/v2/health/live")).status_code == 200


async def test_the_host_header_cannot_change_the_path(api):
    error_reply(await api.get("/v1/models", headers={"host": "localhost/health/live?"}), 401)


async def test_metrics_can_be_made_public():
    api = Api(keys=["key"], public_metrics=True)
    assert (await api.get("/metrics")).status_code == 200


async def test_the_version(api):
    assert (await api.get("/version")).json() == {"version": llmserve.__version__}


@pytest.mark.parametrize("probe", ["GET /health/ready", "GET /health", "GET /ping", "POST /ping"])
async def test_readiness_follows_the_models(api, probe):
    assert (await api.request(*probe.split())).status_code == 200
    api.backend.healthy = False
    error_reply(await api.request(*probe.split()), 503)
    assert (await api.get("/health/live")).status_code == 200


async def test_a_clients_text_stays_text_in_logs_headers_and_labels(capsys, caplog):
    caplog.set_level("INFO", "llmserve")
    api, text = Api(log_options=LogOptions(lines=True, prompts=True)), 'a"\n\x1b[2J\u2028'
    api.headers["x-request-id"] = 'not "plain"'
    replies = [await api.chat(model=text), await api.get(f"/{quote(text)}")]
    lines = capsys.readouterr().err.splitlines()
    assert all(line.isascii() and line.isprintable() for line in lines)
    first, second = map(json.loads, lines)
    assert (json.loads(first["body"])["model"], first["error"]) == (text, "model_not_found")
    assert second["path"] == f"/{text}"
    assert first["request_id"] == replies[0].headers["x-request-id"]
    assert first["request_id"].isalnum()
    assert 'llmserve_requests_total{model="",outcome="refused"' in (await api.get("/metrics")).text

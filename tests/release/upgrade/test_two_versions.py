"""A rolling upgrade: each version's frontend in front of the other version's replica.

Both replicas serve one repository, which the released version has packaged. A released frontend
in front of the released replica gives the expected answers.
"""

import contextlib
import json
import queue
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest
import tritonclient.grpc as grpc
from prometheus_client.mmap_dict import MmapedDict, mmap_key
from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.harness import eventually
from tests.release.upgrade.repository import CONTEXT_LENGTH, ITEMS
from tests.release.upgrade.requests import (
    ADMIN_KEY,
    KEY,
    LIMITED_KEY,
    MAX_BODY_BYTES,
    REQUESTS,
    chat,
    get,
    infer,
    post,
)
from tests.release.upgrade.versions import REPLICA_HOSTS, loopback_address
from tests.replies import total

# The version of each frontend, and of its replica.
PAIRS = {
    "reference": ("released", "released"),
    "new frontend": ("present", "released"),
    "new replica": ("released", "present"),
}
MIXED = pytest.mark.parametrize("pair", ["new frontend", "new replica"])
ONE_FOR_EACH_MODEL = [
    *(get(f"/v1/models/{name}") for name in ("chat", "embedder", "scripted")),
    *(get(f"/v2/models/{name}/ready") for name in ("add", "double", "pipeline")),
]
SETTINGS = f"""
model-repository: models
api_key_file: keys.txt
admin_key: {ADMIN_KEY}
http_max_input_size: 1
public_metrics: true
profiles:
  chat:
    aliases: [assistant]
"""


@pytest.fixture(scope="module")
def frontends(released, present, folder, replicas):
    """Each listens on the default port, and has settings from every source."""
    keys = f"{KEY}\r\n{LIMITED_KEY} requests_per_minute=1 tokens_per_minute=9000  # Équipe\r\n"
    (folder / "keys.txt").write_bytes(keys.encode("utf-16"))
    (folder / "settings.yaml").write_text(SETTINGS)
    versions, frontends = {"released": released, "present": present}, {}
    with contextlib.ExitStack() as stack:
        for replica in replicas:
            replica.wait_until_ready()
        for number, (name, (frontend, replica)) in enumerate(PAIRS.items(), 4):
            host, triton = loopback_address(number), REPLICA_HOSTS[replica]
            command = ("serve", "--triton-url", f"{triton}:8001", "--no-public-metrics")
            command += ("--model-repository", folder / "models")
            env = {
                "LLMSERVE_CONFIG": folder / "settings.yaml",
                "LLMSERVE_HOST": host,
                "LLMSERVE_HTTP_MAX_INPUT_SIZE": MAX_BODY_BYTES,
                "TRITON_HTTP_URL": f"{triton}:8000",
            }
            server = versions[frontend].server(f"http://{host}:9000", *command, env=env)
            frontends[name] = stack.enter_context(server)
        for frontend in frontends.values():
            frontend.wait_until_ready()
            eventually(lambda f=frontend: all(send(f, r).is_success for r in ONE_FOR_EACH_MODEL))
        yield frontends
        for server in (*frontends.values(), *replicas):
            server.process.terminate()  # All at once, as each takes seconds to stop.


def headers(request):
    authorization = {"authorization": f"Bearer {request.key}"} if request.key else {}
    return authorization | {"x-request-id": "upgrade"}


def send(server, request):
    method, path = request.method, request.path
    return server.http.request(method, path, json=request.body, headers=headers(request))


@pytest.fixture(scope="module", autouse=True)
def replies(frontends):
    """Each frontend's replies, and then its metrics, before any test has added to its traffic."""
    requests = REQUESTS | {"last scrape": get("/metrics"), "openapi": get("/openapi.json")}
    return {
        pair: {name: send(frontend, request) for name, request in requests.items()}
        for pair, frontend in frontends.items()
    }


def flatten(value, path=()):
    """Yields each value inside a JSON document with its path."""
    if value and isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from flatten(value[key], (*path, key))
    else:
        yield path, value


# Values that differ between two runs or two releases, and messages, which may be reworded.
VARYING = re.compile(
    r"(^|\.)(id|item_id|call_id|created|created_at|completed_at)$|^timings\.|^version$"
    r"|^error(\.message)?$"
)


def body_of(response):
    if response.headers["content-type"].startswith("text/event-stream"):
        events = re.findall(r"^data: (.*)$", response.text, re.MULTILINE)
        return [event if event == "[DONE]" else json.loads(event) for event in events]
    return response.json() if response.headers["content-type"] == "application/json" else None


def comparable(response):
    fields = {}
    for path, value in flatten(body_of(response)):
        name = re.sub(r"127\.[\d.]+:8001", "REPLICA", ".".join(map(str, path)))
        if "formats" in path:  # A model's entry has gained this field.
            continue
        if path[-1:] in (("store",), ("previous_response_id",), ("truncation",)):
            continue  # A response has gained these.
        if path[:1] == ("model_stats",):  # Triton's counts, in no fixed order.
            name, value = re.sub(r"\.\d+", "", name), None
        is_model_or_item = path[:1] == ("data",) and path[-1] in ("id", "item_id")
        if VARYING.search(name) and not is_model_or_item:
            value = type(value).__name__
        elif isinstance(value, str):
            value = re.sub(r"127\.[\d.]+:8001", "REPLICA", value)
        fields[name] = pytest.approx(value, abs=1e-3) if isinstance(value, float) else value
    return fields


@MIXED
@pytest.mark.parametrize("name", REQUESTS)
def test_a_reply_is_the_released_one(replies, pair, name):
    expected, reply = replies["reference"][name], replies[pair][name]
    assert expected.status_code == REQUESTS[name].status, expected.text
    assert reply.status_code == expected.status_code, reply.text
    assert reply.headers.keys() == expected.headers.keys()
    for header in ("content-type", "x-model-version", "x-request-id", "x-ratelimit-limit-tokens"):
        assert reply.headers.get(header) == expected.headers.get(header)
    assert comparable(reply) == comparable(expected)


def test_the_reference_answers_from_the_packaged_files(replies):
    def reply(name):
        return replies["reference"][name].json()

    def text(name):
        return reply(name)["choices"][0]["message"]["content"]

    assert text("chat") != text("adapter")
    assert json.loads(text("schema")).keys() == {"ok"}
    assert reply("/v1/models/chat")["max_model_len"] == CONTEXT_LENGTH
    north = {item for _, item, partition in ITEMS if partition == "north"}
    assert {item["item_id"] for item in reply("retrieval")["data"]} == north
    tensors = [reply(name)["outputs"][0]["data"] for name in ("python model", "ensemble")]
    assert tensors == [[11, 21], [22, 42]]


def test_every_released_error_was_provoked(release, replies):
    provoked = {
        (reply.status_code, error["type"], error["code"])
        for reply in replies["new frontend"].values()
        if reply.is_error and isinstance(error := reply.json()["error"], dict)
    }
    assert provoked >= set(map(tuple, release["errors"]))


def test_every_released_route_was_called(replies):
    called = [(request.method.lower(), request.path) for request in REQUESTS.values()]
    for path, operations in replies["reference"]["openapi"].json()["paths"].items():
        pattern = re.sub(r"{\w+}", "[^/]+", path)
        for method in operations:
            assert any(m == method and re.fullmatch(pattern, p) for m, p in called), path


def request_fields(document):
    """Returns the routes of an OpenAPI document, and the fields of their bodies at any depth."""

    def fields(schema, path):
        if name := schema.get("$ref"):
            schema = document["components"]["schemas"][name.rpartition("/")[2]]
        for name, field in schema.get("properties", {}).items():
            yield f"{path}.{name}"
            yield from fields(field, f"{path}.{name}")
        for part in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), schema.get("items")):
            yield from fields(part, path) if part else ()

    found = set()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method} {re.sub(r'{[a-z_]+}', '{}', path)}"
            content = operation.get("requestBody", {}).get("content", {})
            found |= {route, *fields(content.get("application/json", {}).get("schema", {}), route)}
    return found


def test_openapi_has_the_released_routes_and_fields(replies):
    expected = request_fields(replies["reference"]["openapi"].json())
    assert "post /v1/chat/completions.messages.content.image_url.detail" in expected
    assert expected - request_fields(replies["new frontend"]["openapi"].json()) == set()


@pytest.mark.parametrize("name", ["engine refuses", "engine refuses an image"])
def test_a_new_frontend_sends_an_engine_the_released_request(replies, name):
    expected, sent = (
        json.loads(replies[pair][name].json()["error"]["message"])
        for pair in ("reference", "new frontend")
    )
    assert expected["origin"][0] == "upgrade"
    assert {key: sent.get(key) for key in expected} == expected  # It ignores any other key.


def call_triton(version, model, **inputs):
    """Returns the first response of a replica's model to a plain Triton client."""
    tensors = []
    for name, array in inputs.items():
        tensor = grpc.InferInput(name, array.shape, "BYTES" if array.dtype == object else "UINT8")
        tensors.append(tensor.set_data_from_numpy(array))
    responses = queue.Queue()
    with grpc.InferenceServerClient(f"{REPLICA_HOSTS[version]}:8001") as client:
        client.start_stream(lambda result, error: responses.put((result, error)))
        client.async_stream_infer(model, tensors)
        result, error = responses.get(timeout=60)
    assert not error
    return result


@pytest.mark.parametrize("model", ["chat", "embedder"])
def test_a_new_replica_describes_a_model_as_released(model):
    def card(version):
        call = np.frombuffer(msgspec.msgpack.encode({"type": "Describe"}), np.uint8)
        reply = call_triton(version, model, llmserve_request=call).as_numpy("llmserve_response")
        card = msgspec.msgpack.decode(reply.tobytes())
        return dict(flatten(card | {"features": set(card["features"])}))

    expected, described = card("released"), card("present")
    assert {key: described.get(key, "missing") for key in expected} == expected


def test_a_new_replica_takes_the_stock_backends_tensors_as_released():
    """A pipeline's Python models call a language model in this way."""
    texts = {"text_input": "Once", "sampling_parameters": '{"temperature": 0, "max_tokens": 6}'}
    inputs = {name: np.array([text], object) for name, text in texts.items()}
    expected, output = (
        call_triton(version, "chat", **inputs).as_numpy("text_output").item()
        for version in ("released", "present")
    )
    assert len(expected) > len("Once")
    assert output == expected


def series(exposition):
    """Returns the families with their types, and the series without what differs between runs."""
    found = set()
    for family in text_string_to_metric_families(exposition):
        found.add((family.name, family.type))
        for sample in family.samples:
            labels = sample.labels | dict.fromkeys(sample.labels.keys() & {"replica"}, "")
            found.add((sample.name, *sorted(labels.items())))
    return found


@MIXED
def test_the_released_metrics_and_labels(replies, pair):
    expected = series(replies["reference"]["last scrape"].text)
    assert {name[:3] for name, *_ in expected} >= {"llm", "vll", "nv_", "pro"}
    assert expected - series(replies[pair]["last scrape"].text) == set()


def test_the_released_metrics_of_metrics_proxy(released, present, tmp_path):
    key = mmap_key("vllm:tokens", "vllm:tokens_total", ["model_name"], ["unknown"], "")
    with contextlib.closing(MmapedDict(str(tmp_path / "counter_1.db"))) as file:
        file.write_value(key, 1, 0)
    url = f"{REPLICA_HOSTS['released']}:8002"
    command = ("metrics-proxy", "--triton-metrics-url", url, "--multiproc-dir", tmp_path)

    def start(version, host):
        return version.server(f"http://{host}:9002", *command, env={"LLMSERVE_HOST": host})

    with start(released, loopback_address(7)) as old, start(present, loopback_address(8)) as new:
        old.wait_until_ready()
        new.wait_until_ready()
        expected, found = (series(proxy.http.get("/metrics").text) for proxy in (old, new))
    assert ("llmserve_metrics_ambiguous_model", ("model_name", "unknown")) in expected
    assert expected - found == set()


def test_serve_runs_a_released_repository_on_its_own_triton(present, folder, replies):
    language_models = shutil.ignore_patterns("chat*", "embedder", "scripted")
    shutil.copytree(folder / "models", folder / "tensor-models", ignore=language_models)
    host = loopback_address(9)
    command = ("serve", "--host", host, "--enable-kserve-frontends")
    env = {"TRITON_MODEL_REPOSITORY": folder / "tensor-models", "TRITON_HTTP_URL": f"{host}:8100"}
    with present.server(f"http://{host}:9000", *command, env=env) as server:
        server.wait_until_ready()
        for name in ("python model", "python model by version", "onnx model", "ensemble"):
            reply = send(server, REQUESTS[name])
            assert comparable(reply) == comparable(replies["reference"][name])
        assert server.http.get(f"http://{host}:8100/v2/models/add/ready").is_success
        with grpc.InferenceServerClient(f"{host}:8001") as client:
            assert client.is_model_ready("add")


def test_the_request_log_has_the_released_fields(frontends):
    def first_chat(pair):
        lines = re.findall(r"^{.*}$", frontends[pair].output, re.MULTILINE)
        record = next(r for r in map(json.loads, lines) if r["path"] == "/v1/chat/completions")
        return {key: "time" in key or "seconds" in key or record[key] for key in record}

    assert first_chat("new frontend") == first_chat("reference")


@MIXED
def test_a_client_that_disconnects_aborts_its_generation(frontends, pair):
    frontend = frontends[pair]

    def counts():
        metrics = send(frontend, get("/metrics")).text
        aborted = total(metrics, "vllm:request_success_total", finished_reason="abort")
        return aborted, total(metrics, "llmserve_requests_total", outcome="disconnected")

    assert counts() == (0, 0)
    request = chat(stream=True, ignore_eos=True, max_tokens=CONTEXT_LENGTH - 100)
    options = {"json": request.body, "headers": headers(request)}
    with frontend.http.stream("POST", request.path, **options) as response:
        next(line for line in response.iter_lines() if re.search(r'"content": ?"[^"]', line))
    eventually(lambda: counts() == (1, 1))


@pytest.mark.parametrize(
    ("leader", "follower"), [("reference", "new frontend"), ("new frontend", "reference")]
)
def test_a_frontend_follows_a_promotion_by_the_other_version(frontends, folder, leader, follower):
    leader, follower = frontends[leader], frontends[follower]

    def admin(verb, **body):
        return send(leader, post(f"/admin/models/add/{verb}", key=ADMIN_KEY, **body))

    def wait_for_version(number):
        eventually(lambda: send(follower, infer("add")).headers["x-model-version"] == str(number))

    with ThreadPoolExecutor() as pool:
        pool.submit(admin, "promote", version=2, steps=[100], step_seconds=60)
        try:
            wait_for_version(2)
            rollout = json.loads((folder / "models/add.rollout.json").read_text())
        finally:
            admin("rollback").raise_for_status()
    assert rollout.keys() == {"format", "live", "previous", "candidate", "share", "until"}
    assert (rollout["live"], rollout["candidate"], rollout["share"]) == (1, 2, 1)
    wait_for_version(1)


@pytest.mark.parametrize("client", ["released", "present"])
def test_the_models_command_manages_the_other_versions_frontend(request, frontends, folder, client):
    frontend = frontends["new frontend" if client == "released" else "reference"]
    client = request.getfixturevalue(client)

    def models(*arguments, key="LLMSERVE_ADMIN_KEY"):
        return client.run("models", *arguments, env={"LLMSERVE_URL": frontend.url, key: ADMIN_KEY})

    def rollout():
        stored = json.loads((folder / "models/add.rollout.json").read_text())
        return stored["live"], stored["previous"]

    assert re.search(r"^add +1 +100%", models("list", key="LLMSERVE_API_KEY"), re.MULTILINE)
    pace = ("--step", 100, "--step-seconds", 0, "--strategy", "side-by-side")
    models("promote", "add", "--version", 2, *pace)
    assert rollout() == (2, 1)
    models("rollback", "add")
    assert rollout() == (1, 2)
    models("unload", "add", "--version", 2)
    assert send(frontend, infer("add/versions/2")).status_code == 404
    models("load", "add", "--version", 2)
    assert send(frontend, infer("add/versions/2")).is_success

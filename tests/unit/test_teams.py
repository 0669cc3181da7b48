"""Keys that have names, models, priorities and caches of their own, and that change at run time."""

import asyncio
import json
import re

import pytest

from llmserve.api.app import PROTOCOLS
from llmserve.api.health import PROBE_PATHS
from llmserve.api.request_log import LogOptions
from llmserve.errors import UsageError
from llmserve.inference.admission import Admission, AdmissionSlot, Capacity
from llmserve.inference.keys import ApiKey
from llmserve.protocol.card import EXTENSIONS
from llmserve.routing.table import ReplicaState, RepositoryState, RoutingTable, build_routes
from llmserve.runtime.keys import read_keys
from llmserve.runtime.reloading import WatchedFiles
from llmserve.runtime.settings import Settings
from tests.replies import assert_valid_exposition, error_reply, total
from tests.unit.conftest import Api
from tests.unit.test_access import every_route
from tests.unit.toys import ScriptedBackend, loaded, served, toy_card


class Teams(Api):
    """Reads its keys from a file, as a server does. It calls with the key `sk-1` by default."""

    def __init__(self, folder, lines, scope="server", **options):
        super().__init__(**options)
        self.file = folder / "keys"
        self.file.write_text(lines)
        self.settings = Settings(models="m", api_key_file=self.file, prefix_cache_scope=scope)
        self.files = WatchedFiles("the keys", [self.file])
        self.load({})
        self.use("sk-1")

    def use(self, key):
        self.headers["authorization"] = f"Bearer {key}"
        return self

    def load(self, contents):
        self.keyring.replace(read_keys(self.settings, contents))

    async def settle(self):
        for _ in range(3):
            await self.files.poll(self.load)

    async def accepts(self, key):
        return (await self.get("/v1/models", headers={"authorization": f"Bearer {key}"})).is_success


@pytest.fixture
def teams(tmp_path):
    return lambda lines, *scope, **options: Teams(tmp_path, lines, *scope, **options)


async def test_a_reload_keeps_counters_and_running_requests(teams):
    api = teams("sk-2\nsk-1 requests_per_minute=2\n")
    await api.chat()
    api.backend.replies = ["x" * 1500]
    running = asyncio.create_task(api.use("sk-2").chat(stream=True))
    while len(api.backend.requests) < 2:  # noqa: ASYNC110
        await asyncio.sleep(0)
    api.load({api.file: b"".join(b"sk-%d requests_per_minute=2\n" % n for n in (1, *range(3, 99)))})
    assert not running.done()
    assert (await running).text.endswith("[DONE]\n\n")
    assert not await api.accepts("sk-2")
    for key, remaining in ("sk-98", "1"), ("sk-3", "1"), ("sk-1", "0"):
        reply = await api.use(key).chat(max_tokens=1)
        assert reply.headers["x-ratelimit-remaining-requests"] == remaining


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("", "holds no key"),
        ("# none\n", "holds no key"),
        ("sk-2\nsk-3 models\n", "line 2"),
        ("sk-2\nsk-", "half written"),
        (None, "cannot read"),
    ],
)
async def test_a_bad_file_keeps_the_old_keys_and_is_logged_once(teams, caplog, content, reason):
    api = teams("sk-1\n")
    api.file.unlink() if content is None else api.file.write_text(content)
    await api.settle()
    assert [await api.accepts(key) for key in ("sk-1", "sk-2", "sk-", "none")] == [1, 0, 0, 0]
    assert caplog.text.count(reason) == 1
    api.file.write_text("sk-2\n")
    await api.settle()
    assert [await api.accepts(key) for key in ("sk-1", "sk-2")] == [False, True]


async def test_a_file_is_loaded_when_it_has_settled_or_when_asked(teams):
    api = teams("sk-1\n")
    api.file.write_text("sk-2")
    await api.files.poll(api.load)
    assert not await api.accepts("sk-2")
    await api.files.poll(api.load, is_asked=True)
    assert await api.accepts("sk-2")


async def test_a_secret_is_swapped_as_kubernetes_does(teams, tmp_path):
    api = teams("sk-1\n")
    for version in "23":
        (tmp_path / version).mkdir()
        (tmp_path / version / "keys").write_text(f"sk-{version}")
        (tmp_path / "..new").symlink_to(version)
        (tmp_path / "..new").replace(tmp_path / "..data")
        if not api.file.is_symlink():
            api.file.unlink()
            api.file.symlink_to("..data/keys")
        await api.settle()
        assert await api.accepts(f"sk-{version}")


async def test_usage_is_logged_and_counted_by_name(teams, capsys, caplog):
    caplog.set_level("INFO", "llmserve")
    api = teams("sk-1 name=search\nsk-2 name=search\nsk-3\n", log_options=LogOptions(lines=True))
    replies = [await api.use(f"sk-{number}").chat() for number in (1, 2, 3)]
    log, metrics = capsys.readouterr().err, (await api.get("/metrics")).text
    logged = [(line["key"], line.get("key_name")) for line in map(json.loads, log.splitlines())]
    assert logged == [(1, "search"), (2, "search"), (3, None)]
    for name, count in ("search", 2), ("unnamed", 1):
        assert total(metrics, "llmserve_key_requests_total", key_name=name) == count
        for kind in "prompt", "completion":
            tokens = total(metrics, "llmserve_key_tokens_total", key_name=name, kind=kind)
            assert tokens == count * replies[0].json()["usage"][f"{kind}_tokens"]
    assert "sk-" not in log + metrics


def with_other_models(api):
    """Serves `toy` and its alias. Every other model's name starts with `secret`."""
    ours = toy_card(names=["toy", "alias"], adapters=("secret-adapter",))
    theirs = toy_card(names=["secret-chat", "secret-alias"])
    versions = loaded("secret-tensors")
    for family, card in ("toy-family", ours), ("secret-family", theirs):
        versions |= loaded(family, text=served(ScriptedBackend(card)))
    repository = RepositoryState(unloadable={"secret-broken": "it is broken"})
    replicas = [ReplicaState("replica", [], versions)]
    api.registry.table = build_routes(replicas, repository, RoutingTable(), 0)
    return api


# A route answers 400 unless its body is valid, so a new one may have to be added here.
_MESSAGES = [{"role": "user", "content": "Hi"}]
_FIELDS = {
    **dict.fromkeys(["prompt", "input", "query", "text_1", "text_2"], "Hi"),
    "messages": _MESSAGES,
    "tokens": [1],
    "max_tokens": 1,
    "documents": ["Hi"],
}


@pytest.mark.parametrize("headers", [{}, {"anthropic-version": "2023-06-01"}])
async def test_no_route_tells_another_model_from_one_that_does_not_exist(teams, headers):
    api = with_other_models(teams("sk-1 models=alias\nsk-2 name=secret\n", keyless_admin=True))
    await api.use("sk-2").chat(model="secret-chat")
    api.use("sk-1").headers.update(headers)
    inference = {route.path: route.body_type for each in PROTOCOLS for route in each.routes}
    hidden = {"secret-chat", "secret-adapter", "secret-alias@1", "secret-family"}
    assert hidden < api.registry.table.by_name.keys()

    async def call(method, path, name):
        fields = inference[path].model_fields if path in inference else ()
        body = {field: _FIELDS[field] for field in fields if field in _FIELDS} | {"model": name}
        url = re.sub(r"{.*?}", "1", re.sub(r"{name.*?}", name, path))
        reply = await api.request(method, url, params={"model": name}, json=body)
        return reply.status_code, reply.text.replace(name, "NAME")

    need_triton = {*PROBE_PATHS, "/v2/models/stats"}  # The next test has the statistics.
    for method, path in (route for route in every_route(api.app) if route[1] not in need_triton):
        status, text = await call(method, path, "absent")
        assert not re.search("secret-|key_name", text), path
        if path in inference or "{name" in path or path == "/tokenizer_info":
            assert status in (403, 404), (path, text)
            for name in *hidden, "secret-tensors", "secret-broken":
                assert await call(method, path, name) == (status, text), (path, name)


async def test_a_key_has_its_models_under_every_name_and_by_default(teams):
    lines = "sk-1 models=alias\nsk-2 models=secret-adapter\nsk-3 models=secret-broken\n"
    api = with_other_models(teams(lines))
    assert [m["id"] for m in (await api.get("/v1/models")).json()["data"]] == ["toy", "alias"]
    for name in "toy", "alias@1", "toy-family":
        assert (await api.chat(model=name)).is_success
    unnamed = {"messages": _MESSAGES}
    assert (await api.post("/v1/chat/completions", json=unnamed)).json()["model"] == "toy"
    assert (await api.get("/v2/models/toy")).is_success
    assert_valid_exposition(metrics := (await api.get("/metrics")).text)
    assert total(metrics, "llmserve_requests_total", model="toy") == 4

    api.use("sk-2")
    assert (await api.post("/v1/chat/completions", json=unnamed)).is_success
    assert "toy" not in (await api.get("/v1/models")).text
    error_reply(await api.chat(), 404)
    assert (await api.get("/v2/models/stats")).json() == {"model_stats": []}
    error_reply(await api.use("sk-3").chat(model="secret-broken"), 503)


def test_an_admin_key_takes_no_models(tmp_path):
    (tmp_path / "keys").write_text("sk-1 models=a\n")
    with pytest.raises(UsageError, match="takes no models="):
        read_keys(Settings(models="m", admin_key_file=tmp_path / "keys"))


@pytest.mark.parametrize(
    ("lines", "field", "header", "expected"),
    [
        ("sk-1 priority=-5", 0, "", -5),
        ("sk-1 priority=-5", -9, "-9", -5),
        ("sk-1 priority=-5", -2, "", -2),
        ("sk-1 priority=-5", 0, "0", 0),
        ("sk-1 priority=5", 7, "6", 7),
        ("sk-1\nsk-2 priority=5", -1, "", 0),
        ("sk-1", -1, "", -1),
        ("sk-1", 0, "100", 100),
        ("sk-1", 0, "soon", 0),
        ("sk-1", 0, "9" * 50, 2**31 - 1),
    ],
)
async def test_a_request_may_only_lower_its_keys_priority(teams, lines, field, header, expected):
    api = teams(lines, card=toy_card(extensions=EXTENSIONS))
    api.headers["x-priority"] = header
    assert (await api.chat(priority=field)).is_success
    assert api.sent.priority == expected


async def test_an_engine_without_priorities_refuses_only_the_field(teams):
    api = teams("sk-1 priority=5")
    api.headers["x-priority"] = "9"
    assert ((await api.chat()).status_code, api.sent.priority) == (200, 0)
    assert error_reply(await api.chat(priority=7), 400).param == "priority"


async def test_an_urgent_key_passes_a_full_queue(teams):
    admission = Admission(capacity=Capacity(running=1, queued=2))
    api = teams("sk-1 priority=9\nsk-2\n", admission=admission)
    api.backend.replies = ["x" * 200]

    async def ask(number, key):
        return await api.use(key).chat(max_tokens=100 + number)

    replies = await asyncio.gather(*map(ask, range(5), ["sk-1"] * 4 + ["sk-2"]))
    assert [reply.status_code for reply in replies] == [200, 200, 429, 429, 200]
    assert [task.max_tokens for task in api.backend.requests] == [100, 104, 101]
    assert "more urgent" in error_reply(replies[2], 429).message
    assert (admission.running, admission.queued, admission.open_slots) == (0, 0, 0)


async def test_workers_keep_slots_for_the_urgent_and_serve_them_first(tmp_path):
    capacity = Capacity(running=8, queued=1)
    workers = [Admission(None, capacity, (tmp_path / "ledger", 2, number)) for number in range(2)]
    batch = [AdmissionSlot(workers[0], ApiKey(), 9) for _ in range(8)]
    urgent = [AdmissionSlot(workers[1], ApiKey(index=50)) for _ in range(2)]
    tasks = [asyncio.create_task(slot.acquire()) for slot in (*batch, *urgent)]
    await asyncio.sleep(0)
    assert [task.done() for task in tasks] == [True] * 7 + [False, True, False]
    batch[0].close(0), batch[1].close(0)
    assert workers[0].queued == 1
    await tasks[9]
    tasks[7].cancel()
    await asyncio.wait(tasks)
    assert (workers[0].queued, workers[1].queued) == (0, 0)


@pytest.mark.parametrize(("scope", "caches"), [("server", 1), ("name", 3), ("key", 4)])
async def test_the_prefix_cache_is_salted_by_scope(teams, scope, caches):
    card = toy_card(extensions=EXTENSIONS, max_logprobs=20)
    api = teams("sk-1 name=a\nsk-2 name=a\nsk-3\nsk-4\n", scope, card=card)
    for key in "sk-1", "sk-2", "sk-3", "sk-4":
        assert (await api.use(key).chat()).is_success
        assert (await api.complete(beam_width=2, max_tokens=2)).is_success
    salts = {task.cache_salt for task in api.backend.requests}
    assert len(salts) == caches
    await api.chat(cache_salt=api.backend.requests[0].cache_salt or "mine")
    assert api.sent.cache_salt not in salts


async def test_an_engine_that_cannot_salt_is_sent_nothing(teams):
    api = teams("sk-1", "key", card=toy_card(max_logprobs=20))
    for reply in await api.chat(stream=True), await api.complete(beam_width=2, max_tokens=2):
        assert "--prefix-cache-scope" in error_reply(reply, 400).message
    assert api.backend.requests == []


@pytest.mark.parametrize(
    ("content", "guess"), [("sk-1\nmodels=toy\n", "models=toy"), ("sk-1 models=toy\nsk-", "sk-")]
)
async def test_a_wrapped_or_half_written_line_never_becomes_a_key(teams, content, guess):
    api = teams("sk-1 models=toy")
    api.file.write_text(content)
    await api.settle()
    assert (await api.accepts("sk-1"), await api.accepts(guess)) == (True, False)


async def test_a_renamed_file_needs_no_last_newline_even_after_a_bad_one(teams):
    api = teams("sk-1\n")
    kept, draft = api.file.with_name("kept"), api.file.with_name("draft")
    kept.hardlink_to(api.file)  # It brings the first inode back, as a file system may.
    for file, content in ((draft, "sk-3 bad\n"), (kept, "sk-3")):
        file.write_text(content)
        file.replace(api.file)
        await api.settle()
    assert (await api.accepts("sk-1"), await api.accepts("sk-3")) == (False, True)


async def test_raising_a_limit_frees_a_key_that_had_spent_the_old_one(teams):
    api = teams("sk-1 tokens_per_minute=1\n")
    assert [(await api.chat()).status_code for _ in range(2)] == [200, 429]
    api.file.write_text("sk-1 tokens_per_minute=1000000\n")
    await api.settle()
    assert (await api.chat()).status_code == 200

"""Checks the SQLite store on real files. tests/agents does the same for a real Valkey."""

import asyncio
import contextlib
import sqlite3
import stat

import pytest

from llmserve.errors import UsageError
from llmserve.state.base import StoreError
from llmserve.state.deadlines import WithDeadlines
from llmserve.state.sqlite import SqliteStore
from llmserve.state.urls import open_store
from tests.replies import error_reply, response_events, response_reply, total
from tests.stores import StoreTests
from tests.unit.conftest import Api


@pytest.fixture
def file(tmp_path):
    return tmp_path / "responses.db"


@pytest.fixture
async def opened(file):
    async with contextlib.AsyncExitStack() as stack:

        def opened(seconds=60, max_bytes=2**30):
            store = open_store(f"sqlite://{file}", None, seconds, max_bytes)
            stack.push_async_callback(store.aclose)
            return store

        yield opened


def query(file, statement):
    with contextlib.closing(sqlite3.connect(file, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


class TestSqlite(StoreTests):
    pass


async def test_a_file_lasts_is_private_and_loses_what_has_expired(file, opened):
    for seconds, key in (60, "kept"), (0.001, "expired"):
        store = open_store(f"sqlite:{file}", None, seconds, 2**20)
        await store.put("a", {key: b"1"})
        await store.aclose()
    await asyncio.sleep(0.002)
    assert await opened().get("a", ["kept"]) == [b"1"]
    assert query(file, "SELECT key FROM entries") == [("kept",)]
    assert {stat.S_IMODE(each.stat().st_mode) for each in file.parent.iterdir()} == {0o600}


async def test_when_it_is_full_the_largest_owner_loses_its_oldest(file, opened):
    store, keys = opened(max_bytes=2**20), [str(n) for n in range(40)]
    for _ in range(20):  # What is replaced must not stay counted.
        await store.put("modest", {"old": bytes(50_000)})
    for key in keys:
        await store.put("greedy", {key: bytes(100_000)})
    assert await store.size("modest", ["old"]) == 50_000
    assert list(map(bool, await store.get("greedy", keys))) == [False] * 31 + [True] * 9
    [(pages,)], [(page_size,)] = query(file, "PRAGMA page_count"), query(file, "PRAGMA page_size")
    assert pages * page_size < 1.1 * 2**20
    with pytest.raises(StoreError, match="above the store's limit"):
        await store.put("greedy", {"huge": bytes(2**20)})
    assert await store.size("greedy", keys) == 900_000


async def test_large_writes_fail_before_they_evict_a_smaller_owner(file, opened):
    store = opened(max_bytes=2**20)
    for owner in "modest", "greedy":
        await store.put(owner, {"old": bytes(5000)})
    with pytest.raises(StoreError, match="above the store's limit"):
        await store.put("greedy", {"huge": bytes(2**20 - 2500)})
    writes = [store.put("greedy", {str(n): bytes(600_000)}) for n in range(4)]
    writes += [store.put(owner, {"new": b"1"}) for owner in ("modest", "greedy")]
    failures = await asyncio.gather(*writes, return_exceptions=True)
    stored = await store.get("greedy", [*"0123"])
    assert [failure is None for failure in failures] == [*map(bool, stored), True, True]
    assert sum(map(bool, stored)) == 1
    assert [await store.size(owner, ["old", "new"]) for owner in ("modest", "greedy")] == [5001] * 2
    await store.put("third", {"large": bytes(500_000)})
    assert await store.size("modest", ["old"]) == 5000
    assert query(file, "SELECT sum(bytes) FROM entries")[0][0] <= 2**20


async def test_the_entries_of_one_write_are_evicted_together(opened):
    store = opened(max_bytes=2**20)
    await store.put("a", {"large": bytes(600_000), "small": b"1"})
    await store.put("a", {"next": bytes(600_000)})
    assert list(map(bool, await store.get("a", ["large", "small", "next"]))) == [False, False, True]


def test_a_file_that_cannot_be_used_is_refused_at_the_start(file):
    def failure(path):
        with pytest.raises(UsageError, match="cannot open the store of --state-url") as caught:
            open_store(f"sqlite:{path}", None, 60, 2**20)
        return str(caught.value)

    assert "No such file" in failure(file / "missing")
    query(file, "PRAGMA user_version = 2")
    assert "newer release" in failure(file)
    file.write_text("This is some other file. " * 10)
    assert "not a database" in failure(file)


async def test_while_the_file_is_locked_replies_say_that_they_are_not_stored(file, opened, caplog):
    store = WithDeadlines(SqliteStore(file, 60, 2**20, is_durable=False), seconds=0.3)
    api = Api(store=store)
    before = response_reply(await Api(store=opened()).respond())
    with contextlib.closing(sqlite3.connect(file, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        unstored = response_reply(await api.respond(metadata={"store": "true"}))
        assert (before.store, unstored.store, unstored.output_text) == (True, False, "Hello")
        with pytest.raises(StoreError, match="stopped answering"):  # It no longer waits.
            await store.put("a", {"x": b""})
        created, *_, last = response_events(await api.respond(stream=True, store=True))
        assert (created.response.store, last.response.store) == (True, False)
        assert last.type == "response.completed"
        error = error_reply(await api.respond(previous_response_id=before.id), 503)
        assert error.code == "store_unavailable"
    assert total(api.metrics.expose(), "llmserve_stored_responses_total", outcome="failed") == 2
    assert caplog.text.count("The store of responses failed") == 1
    async with asyncio.timeout(10):
        while not response_reply(await api.respond()).store:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    await store.aclose()

"""Stores responses in a real Valkey, which scripts/test-agents installs."""

import asyncio
import contextlib
import signal
import socket
import subprocess
from pathlib import Path

import pytest
import redis

from llmserve.errors import UsageError
from llmserve.state.base import StoreError
from llmserve.state.urls import open_store
from tests.e2e.harness import eventually, free_port
from tests.replies import error_reply, response_events, response_reply
from tests.stores import StoreTests, exchange, limited
from tests.unit.conftest import Api

PROGRAM = Path(__file__).parents[2] / ".venv-valkey/bin/valkey-server"
PASSWORD = "pass-9f3a1c"


class Valkey:
    def __init__(self, folder):
        self._folder, self._port = folder, free_port()
        self.url = f"valkey://:{PASSWORD}@127.0.0.1:{self._port}/1"
        self.client = redis.Redis("127.0.0.1", self._port, 1, PASSWORD)

    def __enter__(self):
        options = ["--bind", "127.0.0.1", "--port", str(self._port), "--requirepass", PASSWORD]
        self.process = subprocess.Popen([PROGRAM, *options, "--save", ""], cwd=self._folder)
        eventually(self._is_listening)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def _is_listening(self):
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self._port)) == 0


@pytest.fixture
def valkey(tmp_path):
    with Valkey(tmp_path) as valkey:
        yield valkey


@pytest.fixture
async def opened(valkey):
    async with contextlib.AsyncExitStack() as stack:

        def opened(seconds=60, url=valkey.url):
            store = open_store(url, None, seconds, 0)
            stack.push_async_callback(store.aclose)
            return store

        yield opened


class TestValkey(StoreTests):
    pass


async def test_requests_that_do_not_need_it_work_while_it_is_down(valkey, opened, caplog):
    api = Api(store=opened())
    before = response_reply(await api.respond())
    valkey.__exit__()
    assert (before.store, response_reply(await api.respond()).store) == (True, False)
    assert response_events(await api.respond(stream=True))[-1].response.store is False
    assert (await api.chat()).status_code == 200
    error = error_reply(await api.respond(previous_response_id=before.id), 503)
    assert (error.code, "127.0.0.1" in error.message) == ("store_unavailable", False)
    error_reply(await api.delete(f"/v1/responses/{before.id}"), 503)
    assert ("failed" in caplog.text, PASSWORD in caplog.text) == (True, False)

    for _ in range(2):  # The second restart finds a dead connection in the pool.
        with valkey:
            assert response_reply(await api.respond()).store


async def test_frontends_count_alone_while_it_is_down(valkey, opened, caplog):
    one, other = (limited(opened(), requests_per_minute=1) for _ in range(2))
    valkey.__exit__()
    assert [(await one.chat()).status_code for _ in range(2)] == [200, 429]
    await exchange(one, other)
    assert caplog.text.count("counts limits alone") == 2
    assert not other.shared.is_working
    with valkey:
        async with asyncio.timeout(10):
            while other.admission.usage_of(other.keyring.anonymous).quotas()[0].remaining:
                await exchange(one, other)
    assert other.shared.is_working


async def test_only_the_first_request_waits_for_one_that_hangs(valkey, opened):
    api = Api(store=opened())
    before = response_reply(await api.respond())
    valkey.process.send_signal(signal.SIGSTOP)
    assert response_reply(await api.respond()).store is False
    with pytest.raises(StoreError, match="stopped answering"):
        await api.store.put("a", {"x": b""})
    valkey.process.send_signal(signal.SIGCONT)
    async with asyncio.timeout(10):
        while not response_reply(await api.respond()).store:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    assert response_reply(await api.get(f"/v1/responses/{before.id}")) == before


async def test_one_that_is_full_can_still_be_read(valkey, opened, caplog):
    api = Api(store=opened())
    before = response_reply(await api.respond())
    valkey.client.config_set("maxmemory", 1)
    later = response_reply(await api.respond(instructions="SECRET", previous_response_id=before.id))
    assert later.store is False
    assert ("maxmemory" in caplog.text, "SET " in caplog.text) == (True, False)


async def test_no_error_quotes_the_password(valkey, opened, caplog):
    api = Api(store=opened(url=valkey.url.replace(PASSWORD, "wrong-word")))
    assert response_reply(await api.respond()).store is False
    assert ("invalid" in caplog.text, "wrong-word" in caplog.text) == (True, False)
    for url in f"redis://user:{PASSWORD}", f"{valkey.url}?{PASSWORD}=1":
        with pytest.raises(UsageError) as caught:
            opened(url=url)
        assert PASSWORD not in str(caught.value)

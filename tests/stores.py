"""Holds the tests that every kind of store must pass. A subclass supplies the fixture `opened`."""

import asyncio

from llmserve.inference import shared_limits
from llmserve.inference.admission import AdmissionSlot
from llmserve.inference.keys import KeyLimits
from llmserve.inference.shared_limits import SharedLimits
from tests.formats.corpus import qwen3
from tests.replies import error_reply, response_reply
from tests.unit.conftest import Api


def frontend(store, *keys):
    api = Api(qwen3(context_length=2048), store=store, keys=keys)
    api.headers["authorization"] = "Bearer ours"
    return api


def limited(store, **limits):
    """Returns a frontend whose clients have limits, which `exchange` shares through the store."""
    api = Api(limits=KeyLimits(**limits))
    api.shared = SharedLimits(api.admission, store)
    return api


async def exchange(*frontends):
    for api in frontends * 2:
        await api.shared.exchange()


class StoreTests:
    async def test_frontends_count_requests_and_tokens_together(self, opened, monkeypatch):
        monkeypatch.setattr(shared_limits, "_HEARTBEAT_SECONDS", 0)
        limits = {"requests_per_minute": 3, "tokens_per_minute": 100}
        one, other, late = (limited(opened(), **limits) for _ in range(3))
        await exchange(one, other, one, other)
        used = (await one.chat()).json()["usage"]["total_tokens"]
        await other.chat()
        await exchange(one, other)
        headers = (await other.chat()).headers
        assert headers["x-ratelimit-remaining-requests"] == "0"
        assert 0 <= int(headers["x-ratelimit-remaining-tokens"]) - (100 - 2 * used) < 10
        await exchange(one, other, late)
        assert [(await api.chat()).status_code for api in (one, other, late)] == [429] * 3

    async def test_a_frontend_that_falls_silent_frees_its_keys_slots(self, opened, monkeypatch):
        monkeypatch.setattr(shared_limits, "_HEARTBEAT_SECONDS", 0)
        one, other = (limited(opened(), concurrency=1) for _ in range(2))
        AdmissionSlot(one.admission, one.keyring.anonymous).charge_key_limits()
        await exchange(one, other)
        assert "1 requests at once" in error_reply(await other.chat(), 429).message
        monkeypatch.setattr(shared_limits, "_SILENCE_SECONDS", 0)
        await exchange(other)
        assert (await other.chat()).is_success
        assert len(await opened().exchange({}, [])) == 1

    async def test_values_are_written_read_and_deleted_for_their_owner_alone(self, opened):
        store = opened()
        await store.put("a", {"x": b"\0\xff", "y": b"123"})
        await store.delete("b", ["x"])
        assert await store.get("a", ["y", "z", "x"]) == [b"123", None, b"\0\xff"]
        assert await store.size("a", ["y", "z", "x"]) == 5
        assert (await store.get("b", ["x"]), await store.size("b", ["x"])) == ([None], 0)
        await store.delete("a", ["x", "z"])
        assert await store.get("a", ["x", "y"]) == [None, b"123"]

    async def test_values_expire(self, opened):
        await opened(seconds=0.01).put("a", {"short": b"1"})
        await (store := opened()).put("a", {"long": b"22"})
        await asyncio.sleep(0.02)
        assert await store.get("a", ["short", "long"]) == [None, b"22"]
        assert await store.size("a", ["short", "long"]) == 2

    async def test_many_writes_at_once_all_arrive(self, opened):
        stores, keys = [opened(), opened()], [str(n) for n in range(2400)]
        groups = [keys[start : start + 12] for start in range(0, len(keys), 12)]
        entries = [{key: key.encode() for key in group} for group in groups]
        await asyncio.gather(*(stores[n % 2].put("a", each) for n, each in enumerate(entries)))
        assert await opened().get("a", keys) == [key.encode() for key in keys]

    async def test_frontends_share_responses_whatever_the_order_of_their_keys(self, opened):
        one, other = frontend(opened(), "ours", "theirs"), frontend(opened(), "theirs", "ours")
        first = response_reply(await one.respond(input="First"))
        second = response_reply(await other.respond(input="Second", previous_response_id=first.id))
        assert "First" in other.prompt
        path = f"/v1/responses/{second.id}"
        assert response_reply(await one.get(path)) == second

        other.headers["authorization"] = "Bearer theirs"
        error_reply(await other.get(path), 404)
        error_reply(await other.get(f"{path}/input_items"), 404)
        error_reply(await other.delete(path), 404)
        error_reply(await other.respond(previous_response_id=second.id), 400)
        for item_id in second.output[0].id, f"item_{second.id[5:]}_0":
            error_reply(await other.respond(input=[{"id": item_id}]), 404)
            response_reply(await one.respond(input=[{"id": item_id}]))

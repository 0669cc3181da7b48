"""Holds the tests that every kind of store must pass. A subclass supplies the fixture `opened`."""

import asyncio

from tests.formats.corpus import qwen3
from tests.replies import error_reply, response_reply
from tests.unit.conftest import Api


def frontend(store, *keys):
    api = Api(qwen3(context_length=2048), store=store, keys=keys)
    api.headers["authorization"] = "Bearer ours"
    return api


class StoreTests:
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

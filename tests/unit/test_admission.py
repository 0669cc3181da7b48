import asyncio
import time

import pytest

from llmserve.inference import admission as module
from llmserve.inference import key_usage
from llmserve.inference.admission import Admission, AdmissionSlot, Capacity
from llmserve.inference.keys import ApiKey, KeyLimits
from llmserve.protocol.errors import RateLimited
from tests.replies import error_reply
from tests.unit.conftest import Api

SECOND = {"authorization": "Bearer second"}


def api_with_limits(**limits):
    api = Api(limits=KeyLimits(**limits), keys=["first", "second"])
    api.headers["authorization"] = "Bearer first"
    return api


async def test_requests_per_minute_are_counted_by_key_and_refill(monkeypatch):
    api = api_with_limits(requests_per_minute=2)
    replies = [await api.chat(stream=stream) for stream in (False, True, False)]
    assert [r.headers["x-ratelimit-remaining-requests"] for r in replies] == ["1", "0", "0"]
    assert [r.headers["x-ratelimit-reset-requests"] for r in replies] == ["30s", "1m0s", "1m0s"]
    assert "2 requests per minute" in error_reply(replies[2], 429).message
    assert replies[2].headers["retry-after"] == "30"
    assert (
        await api.post("/tokenize", headers=SECOND, json={"model": "toy", "prompt": ""})
    ).is_success

    later = time.monotonic() + 30
    monkeypatch.setattr(key_usage, "time", type("Clock", (), {"monotonic": lambda: later}))
    assert [(await api.chat()).status_code for _ in range(2)] == [200, 429]


async def test_tokens_are_charged_as_used():
    api = api_with_limits(tokens_per_minute=40)
    used = (await api.chat()).json()["usage"]["total_tokens"]
    assert (await api.chat()).headers["x-ratelimit-remaining-tokens"] == str(40 - used)
    assert "40 tokens per minute" in error_reply(await api.chat(), 429).message


async def test_a_keys_concurrency():
    api = api_with_limits(concurrency=2)
    api.backend.replies = ["x" * 200]
    replies = await asyncio.gather(*(api.chat() for _ in range(5)))
    assert sorted(reply.status_code for reply in replies) == [200, 200, 429, 429, 429]
    assert (await api.chat()).is_success


async def test_the_queue_is_bounded_and_in_order():
    api = Api(admission=Admission(capacity=Capacity(running=1, queued=3)))
    api.backend.replies = ["x" * 200]
    replies = await asyncio.gather(*(api.chat(max_tokens=100 + n) for n in range(6)))
    assert [reply.status_code for reply in replies] == [200] * 4 + [429] * 2
    assert [request.max_tokens for request in api.backend.requests] == [100, 101, 102, 103]
    assert "limit of 1 concurrent" in error_reply(replies[-1], 429).message
    assert replies[-1].headers["retry-after"] == "1"
    assert (api.admission.running, api.admission.queued, api.admission.open_slots) == (0, 0, 0)


async def test_workers_share_slots_body_memory_and_rate_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_QUEUE_SECONDS", 0.05)
    capacity = Capacity(running=1, queued=1, body_bytes=300_000)
    workers = [Admission(None, capacity, (tmp_path / "ledger", 2, number)) for number in range(2)]
    key = ApiKey(limits=KeyLimits(requests_per_minute=2))
    first, second = (AdmissionSlot(worker, key) for worker in workers)
    first.charge_key_limits(), second.charge_key_limits()
    with pytest.raises(RateLimited, match="per minute"):
        AdmissionSlot(workers[0], key).charge_key_limits()
    first.hold_body(200_000)
    with pytest.raises(RateLimited, match="300000 bytes"):
        second.hold_body(200_000)
    second.hold_body(1000)

    await first.acquire()
    with pytest.raises(RateLimited, match="made room"):
        await second.acquire()
    workers[1].counters.clear(0)  # This happens when the first worker dies.
    await second.acquire()

"""No request may hurt another: each of these once stalled, exhausted or ejected a server."""

import asyncio
import base64
import gc
import io
import json
import tracemalloc
from functools import partial

import psutil
import pytest
from PIL import Image

from llmserve.constraints import compiler_pool
from llmserve.constraints.compiler import LimitExceeded
from llmserve.constraints.compiler_pool import isolated, with_compiler
from llmserve.constraints.verifier import Verifier
from llmserve.inference.admission import Admission, Capacity
from llmserve.protocol.delta import failed
from llmserve.protocol.errors import ENGINE_SILENT, ENGINE_STOPPED
from tests.replies import chat_chunks, chat_reply, error_reply, total
from tests.unit.conftest import Api
from tests.unit.toys import ScriptedBackend, hermes, json_schema, routes_to, served, toy_card

ENDLESS = 'start: A B\nA: /a+/\nB: "ab"'
TOOL = {"type": "function", "function": {"name": "f"}}
# Its `pattern` sends verification to a compiler process, and no grammar can enforce it.
NOT_ZERO = {"type": "string", "pattern": "^(?!0)"}


def busy_compilers():
    children = psutil.Process().children()
    running = (child for child in children if child.status() == psutil.STATUS_RUNNING)
    return [child for child in running if "llmserve.constraints.compiler" in child.cmdline()]


def spin():
    """Runs in a compiler for hours, inside one native call that holds the GIL."""
    return with_compiler(partial(isolated, sum, range(10**13)))


def wide(size, seed=0):
    return {
        "type": "object",
        "properties": {f"p{seed}_{n}": {"type": "string"} for n in range(size)},
    }


@pytest.fixture
def short_limits(monkeypatch):
    for name, seconds in (("FAST", 0.05), ("SLOW", 0.1)):
        lane = getattr(compiler_pool, name)
        monkeypatch.setattr(compiler_pool, name, lane._replace(cpu_seconds=seconds))


@pytest.mark.parametrize("grammar", [ENDLESS, '%llguidance {"no_forcing": false}\n' + ENDLESS])
async def test_a_grammar_with_an_endless_forced_run_compiles_and_runs(api, grammar):
    api.backend.replies = ["aaaa"]
    assert (
        chat_reply(await api.chat(guided_grammar=grammar, max_tokens=2)).choices[0].finish_reason
        == "length"
    )
    assert not api.allows("aab")


async def test_work_past_its_limit_really_ends(short_limits):
    with pytest.raises(LimitExceeded):
        await spin()
    assert busy_compilers() == []


async def test_work_that_fills_the_memory_ends():
    with pytest.raises(LimitExceeded):
        await with_compiler(partial(isolated, bytearray, 3 * 2**30))


async def test_a_schema_past_the_limit_is_the_clients_error(api, short_limits):
    error = error_reply(await api.chat(response_format=json_schema(wide(30_000))), 400)
    assert "did not compile" in error.message


async def test_small_and_cached_requests_pass_slow_ones_and_abandoned_work_ends(api):
    chat_reply(await api.chat(tools=[TOOL]))
    slow = [asyncio.create_task(spin()) for _ in range(4)]
    await asyncio.sleep(0)
    chat_reply(await api.chat(tools=[TOOL]))
    chat_reply(await api.chat(tools=[{"type": "function", "function": {"name": "new"}}]))
    assert not any(task.done() for task in slow)
    for task in slow:
        task.cancel()
    async with asyncio.timeout(5):
        while busy_compilers():  # noqa: ASYNC110
            await asyncio.sleep(0.05)


async def test_waiting_for_a_compiler_does_not_count_against_the_limit(api, short_limits):
    slow = asyncio.gather(*(spin() for _ in range(8)), return_exceptions=True)
    await asyncio.sleep(0)
    api.backend.replies = ["a"]
    chat_reply(await api.chat(guided_choice=["a", "b"]))
    assert {type(outcome) for outcome in await slow} == {LimitExceeded}


async def test_a_request_that_waits_too_long_for_a_compiler_gets_a_429(api, monkeypatch):
    slow = [asyncio.create_task(spin()) for _ in range(4)]
    await asyncio.sleep(0)
    monkeypatch.setattr(compiler_pool, "_QUEUE_SECONDS", 0.01)
    error_reply(await api.chat(guided_regex="x"), 429)
    for task in slow:
        task.cancel()


@pytest.mark.parametrize(
    ("verifier", "text", "is_quick"),
    [
        (Verifier("choice", json.dumps(list(map(str, range(20_000)))), "p"), "19999", True),
        (Verifier("json", '{"type": "string"}', "p"), '"a"', True),
        (Verifier("json", '{"type": "string"}', "p"), json.dumps("a" * 10**6), False),
        (Verifier("json", json.dumps(wide(1000)), "p"), "{}", False),
        (Verifier("json", json.dumps(NOT_ZERO), "p"), '"a"', False),
        (Verifier("json", '{"items": {"$ref": "#"}}', "p"), "[]", False),
        (Verifier("json", '{"pattern" : "a"}', "p"), '"a"', False),
        (
            Verifier("json", json.dumps({"anyOf": [{"items": {}}] * 200}), "p"),
            str([1] * 999),
            False,
        ),
        (Verifier("grammar", 'start: "a"', "p"), "a", False),
    ],
    ids=[
        "choices",
        "small",
        "long text",
        "large",
        "pattern",
        "reference",
        "spaced",
        "many",
        "grammar",
    ],
)
def test_only_bounded_verification_runs_on_the_event_loop(verifier, text, is_quick):
    assert verifier.passes_quickly(text) == is_quick


async def test_output_that_fails_in_another_process_is_sampled_again(api):
    api.backend.replies = ['"0"', '"0"', '"1"', '"2"']
    reply = chat_reply(await api.chat(response_format=json_schema(NOT_ZERO), n=2))
    assert {choice.message.content for choice in reply.choices} == {'"1"', '"2"'}
    assert await api.outcomes() == {"verified": 2, "resampled": 2}


async def test_a_stream_shows_no_later_call_until_the_one_before_is_verified(api):
    tool = {
        "type": "function",
        "function": {"name": "f", "parameters": {"properties": {"a": NOT_ZERO}}},
    }
    api.backend.replies = [hermes(("f", '{"a": "1"}'), ("f", '{"a": "2"}'))]
    chunks = chat_chunks(await api.chat(tools=[tool], stream=True))
    assert chunks[-1].choices[0].finish_reason == "tool_calls"
    api.backend.replies = [hermes(("f", '{"a": "0"}'), ("f", '{"a": "2"}'))]
    text = (await api.chat(tools=[tool], stream=True)).text
    assert ("constraint_not_satisfied" in text, text.count('"name":"f"')) == (True, 1)


HUGE = "x " * 2**20


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({}, 400),
        ({"stream": True}, 400),
        ({"model": "unknown"}, 404),
        ({"temperature": "hot"}, 400),
        ({"no_such_field": 1}, 400),
        ({"guided_regex": "("}, 400),
        ({"tools": [TOOL]}, 400),
        ({"response_format": json_schema({"title": "new"}, description=HUGE + HUGE)}, 400),
        ({"messages": [{"role": "user", "content": "Hi"}], "user": HUGE, "guided_regex": "a"}, 422),
        ({"messages": [{"role": "user", "content": "Hi"}], "user": HUGE}, 500),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else None,
)
async def test_a_failed_request_is_freed_without_a_collection(api, fields, status):
    if status == 500:
        api.backend.ending = failed("failed", "It broke.")
    body = json.dumps({"model": "toy", "messages": [{"role": "user", "content": HUGE}]} | fields)

    async def chunks():  # The client's own cycles would keep a body that it was given whole.
        yield body.encode()

    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(4):
            error_reply(await api.post("/v1/chat/completions", content=chunks()), status)
        await asyncio.sleep(0.01)
        assert tracemalloc.get_traced_memory()[0] < 2 * len(HUGE)
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize(
    ("reason", "fields", "is_retried"),
    [
        (ENGINE_STOPPED, {"guided_regex": "Hello"}, False),
        (ENGINE_SILENT, {"guided_regex": "Hello"}, False),
        ("The connection to Triton was lost.", {"guided_regex": "Hello"}, True),
        (ENGINE_STOPPED, {}, True),
    ],
)
async def test_a_request_that_may_have_killed_an_engine_reaches_no_second(
    api, reason, fields, is_retried
):
    backends = [ScriptedBackend(), ScriptedBackend()]
    api.registry.table = routes_to(served(*backends))
    for backend in backends:
        backend.ending = failed("unavailable", reason)
    error_reply(await api.chat(**fields), 503)
    assert sum(len(backend.requests) for backend in backends) == 1 + is_retried


def watch_width(backend):
    """Returns a list that gains the number of tasks in the engine, each time that one starts."""
    widths, running, start = [], set(), backend.start

    def counted(task, emit):
        def on_delta(delta):
            if delta.is_last:
                running.discard(on_delta)
            emit(delta)

        running.add(on_delta)
        widths.append(len(running))
        return start(task, on_delta)

    backend.start = counted
    return widths


@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_takes_at_most_half_of_the_free_slots(stream):
    api = Api(admission=Admission(capacity=Capacity(running=9)))
    widths = watch_width(api.backend)
    reply = await api.chat(n=20, stream=stream)
    assert (reply.text.count('"finish_reason":"stop"'), max(widths)) == (20, 5)


async def test_sequences_count_against_the_servers_capacity():
    admission = Admission(capacity=Capacity(running=9, queued=0))
    api = Api(admission=admission)
    api.backend.start = lambda task, emit: lambda: None
    held = [asyncio.create_task(api.chat(n=20)) for _ in range(4)]
    await asyncio.sleep(0.1)
    assert admission.running == 4
    error_reply(await asyncio.wait_for(api.chat(), 10), 429)
    for task in held:
        task.cancel()


async def test_an_image_is_not_copied_for_every_choice_at_once():
    api = Api(toy_card(takes_images=True))
    widths, file = watch_width(api.backend), io.BytesIO()
    Image.new("RGB", (1024, 1024)).save(file, "PNG", compress_level=0)
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}]
    reply = chat_reply(await api.chat(messages=[{"role": "user", "content": content}], n=128))
    assert (len(reply.choices), max(widths)) == (128, 6)


async def test_another_client_gets_its_turn_among_many_embedding_inputs():
    api = Api(toy_card(embedding_size=3))
    embed = partial(api.post, "/v1/embeddings")
    widths = watch_width(api.backend)
    reply = await embed(json={"model": "toy", "input": [[1] * (1 + n % 5) for n in range(2048)]})
    assert [item["embedding"][2] for item in reply.json()["data"]] == [
        1 + n % 5 for n in range(2048)
    ]
    assert max(widths) == 64


async def charged(api):
    metrics = (await api.get("/metrics")).text
    return total(metrics, "llmserve_completion_tokens_total")


async def test_a_beam_search_is_charged_for_every_beam():
    api = Api(toy_card(max_logprobs=64))
    assert (await api.complete(beam_width=32, max_tokens=4)).status_code == 200
    assert await charged(api) == len(api.backend.requests) > 32


async def test_an_abandoned_beam_search_is_charged_too():
    api = Api(toy_card(max_logprobs=64))
    search = asyncio.create_task(api.complete(beam_width=32, max_tokens=1000, length_penalty=9))
    while len(api.backend.requests) < 50:  # noqa: ASYNC110
        await asyncio.sleep(0)
    search.cancel()
    await asyncio.wait([search])
    assert 50 <= await charged(api) <= len(api.backend.requests)

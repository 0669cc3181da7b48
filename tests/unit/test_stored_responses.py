"""Checks stored responses through the API, on the default SQLite store."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest
from openai.types.responses import ResponseItemList

from llmserve.api.parsing import BodyOptions
from llmserve.inference.keys import KeyLimits
from llmserve.protocol.delta import failed
from tests.formats.corpus import card_for, qwen3, template
from tests.replies import error_reply, response_events, response_reply, strictly
from tests.unit.conftest import Api, shared_store
from tests.unit.test_responses import CALL, WEATHER
from tests.unit.toys import hermes, toy_card

LENIENT = BodyOptions(ignore_unknown_fields=True)


@pytest.fixture
def api():
    return Api(qwen3(context_length=2048))


def user(content):
    return {"role": "user", "content": content}


def result_of(response):
    return {"type": "function_call_output", "call_id": response.output[-1].call_id, "output": "-3"}


async def chain(api, *inputs):
    """Sends each input as the next turn of one conversation, and returns the responses' ids."""
    ids = [None]
    for given in inputs:
        ids.append(response_reply(await api.respond(input=given, previous_response_id=ids[-1])).id)
    return ids[1:]


class Watched:
    """Passes calls on to the real store. It counts reads, and makes each write slow."""

    def __init__(self, delay=0):
        self.reads, self.written, self._delay = 0, [], delay
        self.size = shared_store().size

    async def get(self, owner, keys):
        self.reads += 1
        return await shared_store().get(owner, keys)

    async def put(self, owner, entries):
        await asyncio.sleep(self._delay)
        await shared_store().put(owner, entries)
        self.written.append(sum(map(len, entries.values())))


@pytest.mark.parametrize("stream", [False, True])
async def test_each_way_to_continue_gives_the_prompt_of_the_whole_conversation(api, stream):
    api.backend.replies = ["<think>Hm</think>Wait." + CALL]
    reply = await api.respond(input="Oslo?", instructions="OLD", tools=[WEATHER], stream=stream)
    first = response_events(reply)[-1].response if stream else response_reply(reply)
    assert first.store
    assert response_reply(await api.get(f"/v1/responses/{first.id}")) == first

    async def prompt(*items, **fields):
        given = [*items, result_of(first)]
        response_reply(await api.respond(input=given, tools=[WEATHER], **fields))
        return api.prompt

    whole = await prompt(user("Oslo?"), *(item.model_dump() for item in first.output))
    assert "Hm" in whole
    assert await prompt(previous_response_id=first.id, store=False) == whole
    for form in {"type": "item_reference"}, {"type": None}, {}:
        assert await prompt(user("Oslo?"), *(form | {"id": i.id} for i in first.output)) == whole


async def test_a_long_conversation_costs_few_reads_and_no_more_bytes_for_each_turn():
    api = Api(toy_card(context_length=9000), store=(store := Watched()))
    ids = await chain(api, *(f"<{n:03}>" for n in range(131)))
    store.reads = 0
    response = response_reply(await api.respond(input="<131>", previous_response_id=ids[-1]))
    assert response.previous_response_id == ids[-1]
    turns = (f"user\n<{n:03}><|end|><|start|>assistant\n" for n in range(132))
    assert api.prompt == "<s><|start|>" + "Hello<|end|><|start|>".join(turns)
    assert store.reads == 4
    assert store.written[130] <= store.written[64] + 10


async def test_the_write_ends_before_the_reply_does():
    api = Api(store=(store := Watched(delay=0.02)))
    written_at_end = []

    async def app(scope, receive, send):
        async def watch(message):
            if b'"completed_at"' in message.get("body", b""):
                written_at_end.append(len(store.written))
            await send(message)

        await api.app(scope, receive, watch)

    api._transport.app = app
    await api.respond()
    await api.respond(stream=True)
    assert written_at_end == [1, 2]


async def test_deleting_a_response_ends_its_conversation_and_never_shortens_it(api):
    first, second, third = await chain(api, "1", "2", "3")
    item = (await api.openai.responses.retrieve(second)).output[0]
    deleted = await api.delete(f"/v1/responses/{second}")
    assert deleted.json() == {"id": second, "object": "response", "deleted": True}
    with pytest.raises(openai.NotFoundError):
        await api.openai.responses.retrieve(second)
    with pytest.raises(openai.NotFoundError):
        await api.openai.responses.delete(second)
    error_reply(await api.respond(input=[{"id": item.id}]), 404)
    error_reply(await api.get(f"/v1/responses/{third}/input_items"), 404)
    error = error_reply(await api.respond(previous_response_id=third), 400)
    assert (error.code, second in error.message) == ("previous_response_not_found", True)
    response_reply(await api.respond(previous_response_id=first))


@pytest.mark.parametrize("evicted", ["response", "turn"])
async def test_a_response_that_is_partly_evicted_can_be_deleted(api, evicted):
    response = response_reply(await api.respond())
    await api.store.delete("", [f"{evicted}:{response.id}"])
    path = f"/v1/responses/{response.id}"
    assert (await api.delete(path)).status_code == 200
    for gone in path, f"{path}/input_items":
        error_reply(await api.get(gone), 404)
    error_reply(await api.respond(input=[{"id": response.output[0].id}]), 404)


async def test_what_could_not_be_read_back_is_not_stored():
    async def is_stored(api, metadata):
        content = f'{{"input": "Hi", "metadata": {metadata}}}'
        response = (await api.post("/v1/responses", content=content)).json()
        path, status = f"/v1/responses/{response['id']}", 200 if response["store"] else 404
        assert (await api.get(path)).status_code == (await api.delete(path)).status_code == status
        return response["store"]

    assert await is_stored(Api(), '{"a":' * 254 + "1" + "}" * 254)
    assert not await is_stored(Api(), '{"a":' * 255 + "1" + "}" * 255)
    # These numbers are four times as long once they have been encoded again.
    small = Api(body_options=BodyOptions(max_body_bytes=3000))
    assert not await is_stored(small, f'{{"a": [{",".join(["1e15"] * 500)}]}}')


async def test_a_stored_custom_call_can_be_continued_and_referred_to(api):
    api.backend.replies = [hermes(("note", '{"input": "Buy \\"milk\\"."}')), "Done."]
    tools = [{"type": "custom", "name": "note"}]
    first = (await api.respond(input="Note it.", tools=tools)).json()
    [call] = first["output"]
    assert (call["type"], call["input"]) == ("custom_tool_call", 'Buy "milk".')
    output = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "NOTED"}

    async def prompt(*items, **fields):
        response_reply(await api.respond(input=[*items, output], tools=tools, **fields))
        return api.prompt

    whole = await prompt(user("Note it."), call)
    assert ("milk" in whole, "NOTED" in whole) == (True, True)
    assert await prompt(previous_response_id=first["id"]) == whole
    assert await prompt(user("Note it."), {"type": "item_reference", "id": call["id"]}) == whole


async def test_what_is_not_stored_does_not_say_that_it_is(api):
    unwanted = response_reply(await api.respond(store=False))
    api.backend.ending = failed("failed", "It broke.")
    broken = response_events(await api.respond(stream=True))[-1].response
    for response in unwanted, broken:
        assert response.store is False
        error_reply(await api.get(f"/v1/responses/{response.id}"), 404)


@pytest.mark.parametrize("options", [None, LENIENT])
@pytest.mark.parametrize("unknown", ["resp_1", "", "a\0'%\n" * 999, f"item_{'0' * 24}_0"], ids=len)
async def test_an_unknown_id_is_an_error(options, unknown):
    api = Api(body_options=options)
    error = error_reply(await api.respond(previous_response_id=unknown), 400)
    assert (error.param, error.code) == ("previous_response_id", "previous_response_not_found")
    assert error_reply(await api.respond(input=[user("Hi"), {"id": unknown}]), 404).param == "input"
    assert not api.backend.requests


async def test_input_items_are_listed_in_pages(api):
    api.backend.replies = [CALL, "Cold."]
    twins = [user("a") | {"id": "same"}, user("b") | {"id": "same", "type": None}]
    given = [*twins, {"role": "assistant", "content": "c"}]
    first = response_reply(await api.respond(input=given, tools=[WEATHER]))
    last = response_reply(
        await api.respond(input=[result_of(first)], previous_response_id=first.id)
    )
    path = f"/v1/responses/{last.id}/input_items"
    page = strictly(ResponseItemList, (await api.get(path)).json())
    kinds = ["function_call_output", "function_call", "message", "message", "message"]
    assert ([item.type for item in page.data], page.has_more) == (kinds, False)
    assert [item.content[0].text for item in page.data[2:]] == ["c", "b", "a"]
    assert (page.data[1].id, page.last_id) == (first.output[0].id, "same")
    for order, items in ("desc", page.data), ("asc", page.data[::-1]):
        pages = api.openai.responses.input_items.list(last.id, limit=2, order=order)
        assert [item.id async for item in pages] == [item.id for item in items]

    response_reply(await api.respond(input=[{"id": page.data[3].id}]))
    assert api.prompt.startswith("<|im_start|>user\nb<")
    for query in "limit=0", "limit=x", "order=up", "after=x", "include=x", "stream=true":
        assert error_reply(await api.get(f"{path}?{query}"), 400).param == query.partition("=")[0]


async def test_a_reference_is_stored_as_the_item_that_it_named(api):
    first = response_reply(await api.respond())
    [second] = await chain(api, [user("Hi"), {"id": first.output[0].id}, user("More")])
    await api.delete(f"/v1/responses/{first.id}")
    response_reply(await api.respond(previous_response_id=second))
    assert api.prompt.count("Hello") == 2


async def test_half_a_surrogate_pair_is_stored_as_it_was_read(api):
    reply = await api.post("/v1/responses", content=json.dumps({"input": [user("a\ud83d")]}))
    response_reply(await api.respond(previous_response_id=response_reply(reply).id))
    assert "a\ufffd" in api.prompt


async def test_stored_items_count_towards_the_limits_of_a_request():
    api = Api(toy_card(context_length=9000), body_options=BodyOptions(max_body_bytes=3000))
    api.backend.replies = ["x" * 500]
    _, last = await chain(api, "a" * 500, "b" * 500)
    error_reply(await api.respond(input="c" * 900, previous_response_id=last), 413)
    reference = {"id": response_reply(await api.respond()).output[0].id}
    response_reply(await api.respond(input=[reference] * 2))
    error_reply(await api.respond(input=[reference] * 9), 413)

    api = Api()
    [many] = await chain(api, [user("Hi"), *[{"type": "reasoning"}] * 9998])
    assert "10000 items" in error_reply(await api.respond(previous_response_id=many), 413).message


async def test_reading_a_response_counts_towards_a_keys_limits():
    api = Api(limits=KeyLimits(requests_per_minute=2))
    path = f"/v1/responses/{response_reply(await api.respond()).id}"
    assert [(await api.get(path)).status_code for _ in "12"] == [200, 429]
    assert api.admission.open_slots == 0


async def test_stored_images_are_held_to_the_media_rules_of_today():
    class Host(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"f" * 2000)

    def serving(**options):
        card = card_for(template("trl/qwen3_vl"), takes_images=True)
        return Api(card, body_options=BodyOptions(**options))

    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as host:
        threading.Thread(target=host.serve_forever, args=[0.01], daemon=True).start()
        allowed = [f"127.0.0.1:{host.server_port}"]
        urls = "data:image/png;base64,eA==", f"http://{allowed[0]}/a.png"
        api = serving(allowed_media_domains=allowed)
        question = user([{"type": "input_image", "image_url": url} for url in urls])
        first, _ = await chain(api, [question], "And?")
        assert [image.data for image in api.sent.images] == [b"x", b"f" * 2000]
        small = serving(allowed_media_domains=allowed, max_body_bytes=2200)
        error_reply(await small.respond(previous_response_id=first), 413)
        error = error_reply(await serving().respond(previous_response_id=first), 400)
        assert (error.param, "--allowed-media" in error.message) == ("previous_response_id", True)
        host.shutdown()
    misplaced = {"role": "system", "content": question["content"][:1]}
    [text] = await chain(api, "Hi")
    error = error_reply(await api.respond(input=[misplaced], previous_response_id=text), 400)
    assert error.param == "input[0]"


async def test_the_stored_form_has_a_version(api):
    turn = {"earlier": [], "input": [user("From version 1")], "output": []}
    for version in 1, 2:
        value = json.dumps(turn | {"version": version}).encode()
        await api.store.put("", {f"turn:resp_v{version}": value})
    response_reply(await api.respond(previous_response_id="resp_v1"))
    assert "From version 1" in api.prompt
    assert "newer" in error_reply(await api.respond(previous_response_id="resp_v2"), 503).message


@pytest.mark.parametrize("options", [None, LENIENT])
async def test_with_storing_off_what_needs_it_is_refused(options):
    api = Api(store=None, body_options=options)
    response = response_reply(await api.respond())
    assert response.store is False
    error_reply(await api.get(f"/v1/responses/{response.id}"), 404)
    error = error_reply(await api.respond(previous_response_id=response.id), 400)
    assert error.param == "previous_response_id"
    assert error_reply(await api.respond(input=[user("Hi"), {"id": "a"}]), 400).param == "input[1]"
    if options:
        assert response_reply(await api.respond(store=True)).store is False
    else:
        assert error_reply(await api.respond(store=True), 400).param == "store"


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("/v1/responses", {"input": "Hi", "conversation": "conv_1"}, "conversation"),
        ("/v1/responses", {"input": "Hi", "prompt": {"id": "p"}}, "prompt"),
        ("/v1/responses", {"input": "Hi", "messages": [user("a")]}, "messages"),
        ("/v1/responses", {"input": [user("a") | {"images": ["b"]}]}, "input[0].images"),
        ("/v1/chat/completions", {"previous_response_id": "r"}, "previous_response_id"),
        ("/v1/chat/completions", {"system": "Be brief."}, "system"),
        ("/v1/chat/completions", {"documents": [{"text": "a"}]}, "documents"),
        ("/v1/completions", {"prompt": "Hi", "suffix": "end"}, "suffix"),
        ("/tokenize", {"prompt": "Hi", "conversation": "c"}, "conversation"),
    ],
)
async def test_a_field_that_carries_the_conversation_is_never_ignored(path, fields, param):
    api = Api(body_options=LENIENT)
    body = ({"messages": [user("Hi")]} if "chat" in path else {}) | fields
    error = error_reply(await api.post(path, json=body), 400)
    assert (error.param, error.code) == (param, "unsupported_parameter")
    if param in body:
        assert (await api.post(path, json=body | {param: None, "unknown": 1})).status_code == 200

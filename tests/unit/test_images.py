"""Checks where images go in real chat templates, and how their URLs are fetched."""

import base64
import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from llmserve.api.parsing import BodyOptions
from tests.formats.corpus import card_for, template
from tests.replies import error_reply
from tests.unit.conftest import Api
from tests.unit.toys import byte_tokenizer, toy_card


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def inline(data):
    return image(f"data:image/png;base64,{base64.b64encode(data).decode()}")


def asking(*parts):
    return [{"role": "user", "content": list(parts)}]


def text(content):
    return {"type": "text", "text": content}


def tool_loop():
    calls = [{"id": n, "function": {"name": "look", "arguments": "{}"}} for n in "12"]
    return [
        *asking(inline(b"0"), text("question")),
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "2", "content": [text("second"), inline(b"2")]},
        {"role": "tool", "tool_call_id": "1", "content": [text("first"), inline(b"1")]},
    ]


@pytest.mark.parametrize(
    ("name", "placeholder", "is_in_result"),
    [
        ("trl/qwen3_vl", "<|image_pad|>", True),
        ("trl/qwen2_5_vl", "<|image_pad|>", False),
        ("trl/gemma3", "<start_of_image>", False),
        ("llama.cpp/mistralai-Ministral-3-14B-Reasoning-2512", "[IMG]", False),
        ("trl/idefics3", "<image>", False),
        ("trl/qwen2_5", "<picture>", True),  # InternVL's models have a template for text alone.
        ("trl/llama3_1", "<picture>", True),
    ],
)
async def test_each_image_has_one_placeholder_in_order(name, placeholder, is_in_result):
    api = Api(card_for(template(name), takes_images=True, image_placeholders=("<picture>",) * 3))
    assert (await api.chat(messages=tool_loop())).status_code == 200
    assert [sent.data for sent in api.sent.images] == [b"0", b"1", b"2"]
    _, question, between, _ = api.prompt.split(placeholder)
    assert "question" in question
    assert "first" in question
    assert ("second" in between) == is_in_result
    assert "'type'" not in api.prompt


async def test_a_placeholder_is_a_token_only_where_an_image_stands():
    tokenizer = byte_tokenizer(special=["<img>"])
    card = toy_card(tokenizer=tokenizer, takes_images=True, image_placeholders=("1<img>", "2<img>"))
    api = Api(card)
    await api.chat(messages=asking(text("a <img>"), inline(b"x"), inline(b"y"), text("b")))
    assert "user\na <img>\n1<img>\n2<img>\nb<|end|>" in api.prompt
    assert api.sent.prompt.count(tokenizer.token_to_id("<img>")) == 2
    error = error_reply(await api.chat(messages=asking(*[inline(b"x")] * 3)), 400)
    assert "limit of 2" in error.message


@pytest.mark.parametrize("field", ["return_token_ids", "prompt_logprobs", "truncate_prompt_tokens"])
async def test_fields_about_the_prompts_tokens_are_refused_beside_an_image(field):
    api = Api(toy_card(takes_images=True))
    fields = {field: True if field == "return_token_ids" else 5}
    assert error_reply(await api.chat(messages=asking(inline(b"x")), **fields), 400).param == field


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["cookie"]))
        kind, _, rest = self.path[1:].partition("/")
        location = {"to": rest, "loop": "/loop"}.get(kind)
        self.send_response(302 if location else 404 if kind == "missing" else 200)
        self.send_header("set-cookie", "user=1")
        if location:
            self.send_header("location", location)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(bytes(int(rest)) if kind == "bytes" else kind.encode())
            for _ in range(100 * (kind == "slow")):
                self.wfile.write(b".")
                time.sleep(0.05)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def image_host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def allowed():
    with image_host() as server:
        yield server


@pytest.fixture
def api(allowed):
    options = BodyOptions(max_body_bytes=30 * 2**20, allowed_media_domains=[allowed.host])
    return Api(toy_card(takes_images=True), body_options=options)


async def test_images_are_fetched_once_each_through_redirects(api, allowed):
    urls = [f"http://{allowed.host}/{path}" for path in ("cat", "to//dog", "cat")]
    assert (await api.chat(messages=asking(*map(image, urls)))).status_code == 200
    assert [sent.data for sent in api.sent.images] == [b"cat", b"dog", b"cat"]
    assert len(allowed.requests) == 3

    part = {"type": "input_image", "image_url": urls[0]}
    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    await api.respond(
        input=[call, {"type": "function_call_output", "call_id": "1", "output": [part]}]
    )
    assert (api.sent.images[0].data, allowed.requests[3:]) == (b"cat", [("/cat", None)])


@pytest.mark.parametrize(
    "url",
    [
        "http://{other}/cat",
        "http://{allowed}@{other}/cat",
        "http://{other}/cat#@{allowed}",
        "http://{allowed}/to/http://{other}/cat",
        "http://{allowed}/to///{other}/cat",
        "ftp://{allowed}/cat",
        "{allowed}/cat",
        "http://{allowed}:x/cat",
    ],
)
async def test_a_host_that_is_not_listed_is_never_called(api, allowed, url):
    with image_host() as other:
        url = url.format(allowed=allowed.host, other=other.host)
        error_reply(await api.chat(messages=asking(image(url))), 400)
        assert (other.requests, api.backend.requests) == ([], [])


@pytest.mark.parametrize(
    ("paths", "status", "message"),
    [
        (["missing"], 400, "status 404"),
        (["loop"], 400, "more than 5 times"),
        ([f"bytes/{20 * 2**20 + 1}"], 400, "limit of 20971520 bytes"),
        ([f"bytes/{16 * 2**20 + n}" for n in range(2)], 413, "With its images"),
        (list(map(str, range(17))), 400, "at most 16 images"),
    ],
)
async def test_fetching_is_limited(api, allowed, paths, status, message):
    parts = [image(f"http://{allowed.host}/{path}") for path in paths]
    assert message in error_reply(await api.chat(messages=asking(*parts)), status).message


async def test_a_host_that_keeps_sending_is_given_up_on(api, allowed, monkeypatch):
    monkeypatch.setattr("llmserve.api.media.FETCH_SECONDS", 0.2)
    response = await api.chat(messages=asking(image(f"http://{allowed.host}/slow")))
    assert "more than 0.2 seconds" in error_reply(response, 400).message


async def test_nothing_is_fetched_for_a_model_that_takes_no_images(allowed):
    api = Api(body_options=BodyOptions(allowed_media_domains=["127.0.0.1"]))
    response = await api.chat(messages=asking(image(f"http://{allowed.host}/cat")))
    assert ("cannot read images" in error_reply(response, 400).message, allowed.requests) == (
        True,
        [],
    )

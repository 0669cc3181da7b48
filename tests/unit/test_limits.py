"""Checks that a request past any limit gets an error that names the limit."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmserve.api import body
from llmserve.api.parsing import BodyOptions
from llmserve.protocol.errors import InvalidRequest
from llmserve.tokenization import vocabulary
from tests.replies import error_reply
from tests.unit.conftest import Api

TOOL = {"type": "function", "function": {"name": "f"}}
USER = {"role": "user", "content": ""}
TRICKY = st.text('"\\[{,]}a', max_size=5)
VALUES = st.recursive(TRICKY, lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner))


@pytest.mark.parametrize(
    ("path", "fields", "limit"),
    [
        ("chat/completions", {"messages": [USER] * 10_001}, "10000"),
        ("responses", {"input": [USER] * 10_001}, "10000"),
        ("chat/completions", {"messages": [USER], "tools": [TOOL] * 513}, "512"),
        ("chat/completions", {"messages": [USER], "stop": ["a"] * 65}, "64"),
        ("chat/completions", {"messages": [USER], "stop": "a" * 1025}, "1024"),
        ("chat/completions", {"messages": [USER], "n": 129}, "128"),
        ("completions", {"prompt": ["a"] * 33, "n": 32}, "1024"),
        ("embeddings", {"input": ["a"] * 2049}, "2048"),
        ("completions", {"prompt": [0] * 2_000_001}, "2000000"),
        ("completions", {"prompt": [[]] * 250_001}, "250000"),
        ("completions", {"metadata": json.loads("[" * 256 + "]" * 256)}, "256"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_limit_is_named(api, path, fields, limit):
    response = await api.post(f"/v1/{path}", json={"model": "toy"} | fields)
    assert response.status_code in (400, 413)
    assert limit in response.json()["error"]["message"]
    assert api.backend.requests == []


async def test_a_chunked_body_is_refused_before_its_end():
    sent = []

    async def endless():
        while True:
            sent.append(1000)
            yield b" " * 1000

    api = Api(body_options=BodyOptions(max_body_bytes=5000))
    response = await api.post("/v1/completions", content=endless())
    assert "5000 bytes" in error_reply(response, 413).message
    assert sum(sent) == 6000


def depth_of(value):
    if isinstance(value, str):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


@given(VALUES, st.integers(1, 40))
def test_depth_is_measured_exactly_wherever_the_body_is_cut(value, piece):
    text, depth = json.dumps([value]).encode(), depth_of(value) + 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(body, "_SCAN_BYTES", piece)
        patch.setattr(body, "MAX_DEPTH", depth)
        body.check_structure(text)
        patch.setattr(body, "MAX_DEPTH", depth - 1)
        with pytest.raises(InvalidRequest, match="nested"):
            body.check_structure(text)


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/tokenize"])
async def test_a_huge_prompt_is_refused_without_encoding_it_all(api, path, monkeypatch):
    encoded, encode_all, text = [], vocabulary._encode_all, "word " * 10**6

    def counting(tokenizer, texts, **options):
        encoded.extend(map(len, texts))
        return encode_all(tokenizer, texts, **options)

    monkeypatch.setattr(vocabulary, "_encode_all", counting)
    fields = {"messages": [USER | {"content": text}]} if "chat" in path else {"prompt": text}
    response = await api.post(path, json={"model": "toy"} | fields)
    assert error_reply(response, 400).code == "context_length_exceeded"
    assert sum(encoded) < len(text) / 100

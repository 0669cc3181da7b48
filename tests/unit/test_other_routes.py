"""Tests the frontend's part in embeddings, tokenising, images and adapters."""

import base64
import struct

import pytest
from openai.types import CreateEmbeddingResponse

from llmserve.protocol.tasks import Image
from tests.replies import chat_reply, error_reply, strictly
from tests.unit.conftest import Api
from tests.unit.toys import BOS, toy_card


@pytest.fixture
def embed():
    api = Api(toy_card(embedding_size=3, context_length=8))
    return lambda **fields: api.post("/v1/embeddings", json={"model": "toy"} | fields)


@pytest.mark.parametrize(
    ("given", "lengths"), [("x", [2]), (["x", "xyz"], [2, 4]), ([1], [1]), ([[1, 2], [1]], [2, 1])]
)
async def test_every_form_of_input_is_embedded_in_order(embed, given, lengths):
    reply = strictly(CreateEmbeddingResponse, (await embed(input=given)).json())
    assert [(item.index, item.embedding) for item in reply.data] == [
        (index, [3, 4, length]) for index, length in enumerate(lengths)
    ]
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(lengths)


async def test_base64_and_fewer_dimensions(embed):
    (data,) = (await embed(input="x", encoding_format="base64", dimensions=2)).json()["data"]
    assert struct.unpack("<2f", base64.b64decode(data["embedding"])) == pytest.approx((0.6, 0.8))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": ""}, "input"),
        ({"input": ["x", "x" * 8]}, "input[1]"),
        ({"input": [[9906, 1917]]}, "input"),
        ({"input": ["x"] * 2049}, "input"),
        ({"input": "x", "dimensions": 4}, "dimensions"),
    ],
)
async def test_bad_embedding_input_is_named(embed, fields, param):
    assert error_reply(await embed(**fields), 400).param == param


async def test_a_model_does_only_its_own_task(api):
    error_reply(await api.post("/v1/embeddings", json={"model": "toy", "input": "x"}), 400)
    embedder = Api(toy_card(embedding_size=3))
    for response in (await embedder.chat(), await embedder.complete(), await embedder.respond()):
        assert "/v1/embeddings" in error_reply(response, 400).message


async def test_tokenize_gives_what_generation_would_start_from(api):
    fields = {
        "messages": [{"role": "user", "content": "<|end|>"}],
        "tools": [{"type": "function", "function": {"name": "f"}}],
    }
    await api.chat(**fields)
    reply = (await api.post("/tokenize", json={"model": "toy"} | fields)).json()
    assert reply == {
        "tokens": api.sent.prompt,
        "count": len(api.sent.prompt),
        "max_model_len": 2048,
    }


async def test_tokenize_and_detokenize_text(api):
    async def tokens(**fields):
        return (
            await api.post("/tokenize", json={"model": "toy", "prompt": "é🦜"} | fields)
        ).json()["tokens"]

    bare = await tokens(add_special_tokens=False)
    assert await tokens() == [BOS, *bare]
    reply = await api.post("/detokenize", json={"model": "toy", "tokens": [BOS, *bare]})
    assert reply.json() == {"prompt": "<s>é🦜"}
    error_reply(await api.post("/detokenize", json={"model": "toy", "tokens": [999]}), 400)
    error_reply(await api.post("/tokenize", json={"model": "toy"}), 400)


VISION_TEMPLATE = (
    "{% for m in messages %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}"
)


def image(data, **rest):
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url, **rest}}


async def test_images_keep_their_places_among_the_text():
    api = Api(toy_card(VISION_TEMPLATE, takes_images=True))
    content = [image(b"1"), {"type": "text", "text": "or"}, image(b"2", detail="low")]
    chat_reply(await api.chat(messages=[{"role": "user", "content": content, "name": "Ada"}]))
    assert api.prompt == "Ada: <image>or<image>"
    assert (api.sent.images, api.sent.fit_context) == ((Image(b"1"), Image(b"2", True)), True)


@pytest.mark.parametrize(("size", "count"), [(1, 17), (20 * 2**20 + 1, 1)])
async def test_image_limits(size, count):
    messages = [{"role": "user", "content": [image(b"x" * size)] * count}]
    response = await Api(toy_card(VISION_TEMPLATE, takes_images=True)).chat(messages=messages)
    assert "above the limit" in error_reply(response, 400).message


async def test_adapters_are_listed_and_served_as_models():
    api = Api(toy_card(adapters=("poet",)))
    listed = (await api.get("/v1/models")).json()["data"]
    assert [(model["id"], model.get("parent")) for model in listed] == [
        ("toy", None),
        ("poet", "toy"),
    ]
    assert chat_reply(await api.chat(model="poet")).model == api.sent.adapter == "poet"
    await api.chat()
    assert api.sent.adapter is None

"""Runs SmolVLM on real vLLM, and compares it with plain transformers."""

import json

import PIL.Image
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.e2e.engine.conftest import VLLM_ENVIRONMENT
from tests.e2e.harness import Server
from tests.e2e.test_transformers_engine import QUESTION, VISION_MODEL, as_part, png
from tests.replies import chat_reply, error_reply

SIZE = {"longest_edge": 512}  # This makes one tile of each image, for speed.


@pytest.fixture(scope="module")
def server(pytestconfig):
    with Server(
        *(VISION_MODEL, "--served-model-name", "m", "--engine", "vllm"),
        *("--engine-python", pytestconfig.getoption("engine_python")),
        *("--dtype", "float32", "--enforce-eager", "--max-model-len", 200),
        *("--mm-processor-kwargs", json.dumps({"size": SIZE})),
        *("--limit-mm-per-prompt.image", 2, "--skip-mm-profiling"),
        env=VLLM_ENVIRONMENT,
    ) as server:
        yield server


def picture(colour):
    return PIL.Image.new("RGB", (80, 30), colour)


def test_two_images_get_the_reply_that_transformers_gives(server):
    images = [picture("red"), picture("blue")]
    processor = AutoProcessor.from_pretrained(VISION_MODEL, size=SIZE)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "image"}, QUESTION]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=images, return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(VISION_MODEL, dtype=torch.float32)
    with torch.no_grad():
        expected = model(**inputs).logits[0, -1].log_softmax(-1).topk(3)

    content = [*(as_part(png(image)) for image in images), QUESTION]
    reply = chat_reply(server.chat(content, max_tokens=1, logprobs=True, top_logprobs=3))
    assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
    found = reply.choices[0].logprobs.content[0].top_logprobs
    assert [entry.token for entry in found] == list(map(processor.decode, expected.indices))
    assert [entry.logprob for entry in found] == pytest.approx(expected.values.tolist(), abs=0.02)


def test_an_image_in_a_tools_result_is_seen_after_a_request_with_it_was_refused(server):
    part = as_part(png(picture("mediumblue")))  # No other test has sent this image.
    error = error_reply(server.chat([part, QUESTION], max_tokens=150), 400)
    assert error.code == "context_length_exceeded"
    messages = [
        {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look"}}]},
        {"role": "tool", "tool_call_id": "1", "content": [part]},
        {"role": "user", "content": [QUESTION]},
    ]
    choices = [" Red", " Green", " Blue"]
    reply = chat_reply(server.chat(messages=messages, temperature=0, guided_choice=choices))
    assert reply.choices[0].message.content == " Blue"


def test_a_bad_image_is_refused_and_a_placeholder_as_text_stays_text(server):
    error = error_reply(server.chat([as_part(b"not an image"), QUESTION], stream=True), 400)
    assert "Image 1 is not" in error.message
    content = [as_part(png(picture("green"))), {"type": "text", "text": "<image>"}]
    assert chat_reply(server.chat(content, max_tokens=1)).usage.prompt_tokens < 100

"""Tests what only the transformers engine does, or can get wrong."""

import asyncio
import base64
import io

import PIL.Image
import pytest
import torch
from transformers import (
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
)

from llmserve.protocol.tasks import Generate, Sampling
from llmserve.worker.engines.transformers import batching
from llmserve.worker.engines.transformers.options import Options
from tests.e2e.harness import MODEL, Server
from tests.replies import chat_reply, error_reply

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIZE = {"longest_edge": 1024}  # Fewer tiles than the model's default, for speed.
QUESTION = {"type": "text", "text": "What colour is this image?"}


@pytest.fixture(scope="module")
def server():
    arguments = ['mm_processor_kwargs={"size": {"longest_edge": 1024}}', "max_model_len=400"]
    flags = [word for argument in arguments for word in ("--engine-arg", argument)]
    with Server(VISION_MODEL, "--served-model-name", "m", *flags) as server:
        yield server


def as_part(data, **rest):
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url, **rest}}


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize(("colours", "detail"), [(["red"], "auto"), (["lime", "blue"], "low")])
def test_images_get_the_reply_that_transformers_gives(server, colours, detail):
    images = [PIL.Image.new("RGB", (80, 30), colour) for colour in colours]
    processor = AutoProcessor.from_pretrained(
        VISION_MODEL, size=SIZE, do_image_splitting=detail != "low"
    )
    messages = [{"role": "user", "content": [{"type": "image"}] * len(images) + [QUESTION]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=images, return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(VISION_MODEL, dtype=torch.float32)
    length = inputs["input_ids"].shape[1]
    output = model.generate(
        **inputs,
        do_sample=False,
        max_new_tokens=8,
        output_logits=True,
        return_dict_in_generate=True,
    )

    parts = [as_part(png(image), detail=detail) for image in images]
    reply = chat_reply(server.chat([*parts, QUESTION], temperature=0, max_tokens=8, logprobs=True))
    (choice,) = reply.choices
    assert choice.message.content == processor.decode(
        output.sequences[0, length:], skip_special_tokens=True
    )
    first_logprob = float(output.logits[0].log_softmax(-1).max())
    assert choice.logprobs.content[0].logprob == pytest.approx(first_logprob, abs=1e-3)
    assert reply.usage.prompt_tokens == length > 2 * 64


def test_a_constrained_reply_fills_what_the_image_leaves_of_the_context(server):
    part = as_part(png(PIL.Image.new("RGB", (9, 9))), detail="low")
    reply = chat_reply(
        server.chat([part, {"type": "text", "text": "a " * 315}], guided_regex="(x1){99}")
    )
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (400, "length")
    assert reply.choices[0].message.content.startswith("x1")


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([b"not an image"], "Image 1 is not"),
        ([png(PIL.Image.effect_noise((64, 64), 50))[:-900]], "Image 1 is not"),
        ([png(PIL.Image.new("1", (6000, 6000)))], "limit of 32000000 pixels"),
        ([png(PIL.Image.new("RGB", (9, 9)))] * 2, "maximum context length is 400"),
    ],
    ids=["garbage", "truncated", "pixels", "context"],
)
def test_a_bad_image_is_refused_before_any_stream(server, images, message):
    error = error_reply(server.chat([*map(as_part, images), QUESTION], stream=True), 400)
    assert (message in error.message, error.param) == (True, "messages")


def test_the_image_token_as_text_stays_text(server):
    assert chat_reply(server.chat("<image>", max_tokens=1)).usage.completion_tokens == 1


async def test_a_full_cache_and_then_cancellations_do_not_wedge_the_engine(tmp_path, monkeypatch):
    config = LlamaConfig(
        vocab_size=49152,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=256,
    )
    LlamaForCausalLM(config).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(tmp_path)
    monkeypatch.setattr(batching, "_SPARE_CACHE_TOKENS", 64)
    engine = batching.BatchingEngine(Options(model=str(tmp_path), served_model_name=["m"]), {})
    scheduler = engine._manager.batch_processor.scheduler
    try:
        endless = Sampling(ignore_eos=True)
        cancels = [engine.start(Generate([n], 250, endless), lambda _: None) for n in range(4)]
        async with asyncio.timeout(30):
            while not scheduler.block_new_requests:  # noqa: ASYNC110 (set by another thread)
                await asyncio.sleep(0)
            for cancel in cancels:
                cancel()
            deltas = asyncio.Queue()
            engine.start(Generate([9], 1), deltas.put_nowait)
            assert (await deltas.get()).finish
    finally:
        engine.close()

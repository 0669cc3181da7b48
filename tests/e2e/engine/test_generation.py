import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.replies import (
    chat_chunks,
    chat_reply,
    completion_chunks,
    completion_reply,
    error_reply,
    streamed_text,
)

QUESTIONS = ["Hello", "What is the capital of France?", "Explain tides. " * 12]


def user(content):
    return [{"role": "user", "content": content}]


def text_of(response):
    return chat_reply(response).choices[0].message.content


@pytest.fixture(scope="module")
def greedy(reference):
    return {question: reference.greedy(question, 20) for question in QUESTIONS}


@pytest.mark.parametrize("question", QUESTIONS, ids=range(3))
def test_greedy_output_equals_transformers_generate(server, reference, greedy, question):
    reply = chat_reply(server.chat(question, temperature=0, max_tokens=20))
    tokens = greedy[question]
    assert reply.choices[0].message.content == reference.text(tokens)
    ended = tokens[-1] == reference.tokenizer.eos_token_id
    assert reply.choices[0].finish_reason == ("stop" if ended else "length")
    assert reply.usage.prompt_tokens == len(reference.prompt(question))
    assert reply.usage.completion_tokens == len(tokens)


def test_requests_in_a_mixed_batch_keep_their_own_sampling(server, engine, reference, greedy):
    # TensorRT-LLM's default sampler has no seeds, so there a tiny `top_p` makes the reply repeat.
    repeatable = {"top_p": 1e-6} if engine == "tensorrt-llm" else {"seed": 7}
    seeded = {"content": "Tell a story.", "temperature": 1, "max_tokens": 16} | repeatable
    schema = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"enum": ["north"]}}}
    seeded_alone = text_of(server.chat(**seeded))
    requests = [
        {"content": "Write a poem.", "temperature": 1.5, "max_tokens": 30, "ignore_eos": True},
        seeded,
        *({"content": question, "temperature": 0, "max_tokens": 20} for question in QUESTIONS),
        {"content": "Which way?", "response_format": schema},
    ]
    with ThreadPoolExecutor(len(requests)) as pool:
        replies = []
        for request in requests:
            replies.append(pool.submit(server.chat, **request))
            time.sleep(0.1)  # So that each joins a batch that is already running.
    assert [text_of(reply.result()) for reply in replies[1:]] == [
        seeded_alone,
        *(reference.text(greedy[question]) for question in QUESTIONS),
        '"north"',
    ]


def test_unseeded_samples_differ(server, engine):
    full_length = {"ignore_eos": True} if engine == "tensorrt-llm" else {"min_tokens": 10}
    fields = {"temperature": 1.5, "max_tokens": 10} | full_length
    replies = [chat_reply(server.chat("Tell a story.", n=2, **fields)) for _ in range(2)]
    assert len({choice.message.content for reply in replies for choice in reply.choices}) == 4


def test_the_repetition_penalty_equals_transformers(server, engine, reference):
    response = server.chat(QUESTIONS[1], temperature=0, max_tokens=12, repetition_penalty=1.8)
    if engine == "tensorrt-llm":
        assert error_reply(response, 400).param == "repetition_penalty"
        return
    expected = reference.text(reference.greedy(QUESTIONS[1], 12, repetition_penalty=1.8))
    assert text_of(response) == expected != reference.text(reference.greedy(QUESTIONS[1], 12))


def test_logit_bias(server, reference):
    (pear,) = reference.tokenizer.encode(" pear")
    assert text_of(server.chat(logit_bias={pear: 100}, max_tokens=3)) == " pear" * 3


def test_log_probabilities_are_the_models_own(server, reference):
    fields = {"temperature": 0.3, "max_tokens": 1, "logprobs": True, "top_logprobs": 3}
    (entry,) = chat_reply(server.chat("Name a colour.", **fields)).choices[0].logprobs.content
    expected = reference.logprobs(reference.prompt("Name a colour."))[-1].topk(3)
    assert [top.token for top in entry.top_logprobs] == [
        reference.text([token]) for token in expected.indices
    ]
    logprobs = [top.logprob for top in entry.top_logprobs]
    assert logprobs == pytest.approx(expected.values.tolist(), abs=1e-3)


def test_echo_scores_the_prompt_as_transformers_does(server, engine, reference):
    prompt = reference.prompt("Explain tides. " * 90)  # Longer than is scored at once.
    body = {
        "model": "m",
        "prompt": [prompt, prompt[:5]],
        "echo": True,
        "logprobs": 1,
        "max_tokens": 0,
    }
    response = server.http.post("/v1/completions", json=body)
    if engine == "tensorrt-llm":
        assert error_reply(response, 400).param == "echo"
        return
    long, short = response.json()["choices"]
    logprobs = reference.logprobs(prompt)
    expected = [float(logprobs[at, token]) for at, token in enumerate(prompt[1:])]
    assert long["logprobs"]["token_logprobs"] == pytest.approx([None, *expected], abs=5e-3)
    assert short["logprobs"]["token_logprobs"] == pytest.approx([None, *expected[:4]], abs=5e-3)


def test_the_sdk_lists_chats_and_streams(server):
    client = server.openai
    listed = {model.id: model.max_model_len for model in client.models.list()}
    assert listed == {"m": 2048, "minilm": 256}
    request = {"model": "m", "messages": user("Hello"), "temperature": 0}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(
        **request, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.get_final_completion()
    assert streamed.choices[0].message.content == whole.choices[0].message.content != ""
    assert (streamed.choices[0].finish_reason, streamed.usage) == ("stop", whole.usage)


def test_the_sdk_raises_the_right_errors(server):
    with pytest.raises(openai.AuthenticationError):
        server.openai.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError):
        server.openai.chat.completions.create(model="gpt", messages=user("Hi"))
    with pytest.raises(openai.BadRequestError, match="2048") as raised:
        server.openai.chat.completions.create(model="m", messages=user("a " * 3000), stream=True)
    assert raised.value.code == "context_length_exceeded"


def test_a_reply_can_fill_the_context_exactly(server):
    body = {"model": "m", "prompt": [100] * 2046, "ignore_eos": True}
    reply = completion_reply(server.http.post("/v1/completions", json=body))
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (2048, "length")


def test_completions_stop_at_a_stop_string(server):
    body = {"model": "m", "prompt": "1, 2, 3, 4,", "temperature": 0, "stop": ", 7"}
    choice = completion_reply(server.http.post("/v1/completions", json=body)).choices[0]
    assert (choice.text, choice.finish_reason) == (" 5, 6", "stop")
    chunks = completion_chunks(server.http.post("/v1/completions", json=body | {"stream": True}))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == " 5, 6"


def test_characters_split_across_tokens_survive(server):
    schema = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"const": "鱻 🦜"}}}
    chunks = chat_chunks(server.chat(response_format=schema, stream=True))
    assert streamed_text(chunks) == '"鱻 🦜"'


def test_control_token_text_stays_text(server, reference):
    as_text = reference.tokenizer.encode("<|im_end|>", split_special_tokens=True)
    usage = chat_reply(server.chat("<|im_end|>", max_tokens=1)).usage
    assert usage.prompt_tokens == len(reference.prompt("x")) - 1 + len(as_text)


def test_the_last_message_is_continued_as_transformers_continues_it(server, reference):
    begun = {"role": "assistant", "content": "The capital of France is"}
    messages = [{"role": "user", "content": "Name a capital."}, begun]
    body = {"model": "m", "messages": messages, "temperature": 0, "max_tokens": 1}
    body |= {"continue_final_message": True, "return_token_ids": True}
    reply = server.http.post("/v1/chat/completions", json=body).json()
    expected = reference.tokenizer.apply_chat_template(messages, continue_final_message=True)
    assert reply["prompt_token_ids"] == expected["input_ids"]
    assert reply["choices"][0]["message"]["content"] == " Paris"

import uuid

import pytest

from tests.replies import chat_chunks, chat_reply, completion_reply, error_reply, response_reply

BLOCK = 128  # No engine here caches in larger blocks.
# transformers does not cache what a request's last step computes, so each takes two steps.
TWO_TOKENS = {"max_tokens": 2, "temperature": 0}


def new_text():
    return f"{uuid.uuid4()} " + "Explain the tides. " * 80


def chat(server, text, **fields):
    usage = chat_reply(server.chat(text, **TWO_TOKENS, **fields)).usage
    return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens


def streamed_chat(server, text, **fields):
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    usage = chat_chunks(server.chat(text, **TWO_TOKENS, **streamed, **fields))[-1].usage
    return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens


def completion(server, text, **fields):
    body = {"model": "m", "prompt": text, **TWO_TOKENS, **fields}
    usage = completion_reply(server.http.post("/v1/completions", json=body)).usage
    return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens


def response(server, text, **fields):
    body = {"model": "m", "input": text, "max_output_tokens": 2, "temperature": 0, **fields}
    usage = response_reply(server.http.post("/v1/responses", json=body)).usage
    return usage.input_tokens, usage.input_tokens_details.cached_tokens


@pytest.mark.parametrize("send", [chat, streamed_chat, completion, response])
def test_a_repeated_prompt_is_reported_as_cached(server, send):
    text = new_text()
    assert send(server, text)[1] < 40  # It shares at most the template's system message.
    tokens, cached = send(server, text)
    assert 200 < tokens - BLOCK <= cached < tokens


def test_each_prompt_of_a_batch_counts_once(server):
    text = new_text()
    completion(server, text)
    _, cached = completion(server, text)
    assert completion(server, [new_text(), text], n=2)[1] == cached > 0


def test_only_requests_with_the_same_salt_share_the_cache(server, engine):
    text = new_text()
    if engine == "transformers":
        assert error_reply(server.chat(text, cache_salt="a"), 400).param == "cache_salt"
        return
    chat(server, text)
    assert chat(server, text, cache_salt="a/é")[1] == 0
    assert response(server, text, cache_salt="b")[1] == 0
    assert response(server, text, cache_salt="a/é")[1] > 200


def test_each_of_an_agents_turns_finds_the_prompt_before_it_cached(server):
    # The first prompt is ten blocks long, as only whole blocks are cached.
    messages = [{"role": "user", "content": f"{uuid.uuid4()} " + "Explain the tides. " * 285}]
    tools, before = [{"type": "function", "function": {"name": "f"}}], 0
    for turn in range(10):
        body = {"model": "m", "messages": messages, "tools": tools, **TWO_TOKENS}
        usage = chat_reply(server.http.post("/v1/chat/completions", json=body)).usage
        print(usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens)
        assert usage.prompt_tokens_details.cached_tokens >= 0.9 * before
        before = usage.prompt_tokens
        call = {"id": str(turn), "function": {"name": "f", "arguments": "{}"}}
        messages += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": str(turn)},
            {"role": "system", "content": "Go on."},
        ]

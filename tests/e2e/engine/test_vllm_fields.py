"""Checks the fields of vLLM's that an engine has to carry out, against plain transformers."""

import pytest
from sentence_transformers import SentenceTransformer

from tests.e2e.engine.conftest import EMBEDDER

QUESTION = "What is the capital of France?"


def reply_to(server, **fields):
    fields = {"temperature": 0, "max_tokens": 10, "return_token_ids": True} | fields
    return server.chat(QUESTION, **fields).raise_for_status().json()


def tokens_of(server, **fields):
    return reply_to(server, **fields)["choices"][0]["token_ids"]


def test_a_stop_token_ends_the_reply_once_min_tokens_allows(server, reference):
    greedy = reference.greedy(QUESTION, 4)
    (choice,) = reply_to(server, stop_token_ids=greedy[-1:], ignore_eos=True)["choices"]
    assert (choice["token_ids"], choice["finish_reason"]) == (greedy, "stop")
    assert choice["message"]["content"] == reference.text(greedy[:-1])
    assert greedy[-1] not in tokens_of(server, stop_token_ids=greedy[-1:], min_tokens=5)[:5]


def test_only_allowed_tokens_are_sampled(server, reference):
    allowed = reference.tokenizer.encode(" yes no maybe")
    expected = reference.greedy(QUESTION, 4, prefix_allowed_tokens_fn=lambda *_: allowed)
    assert tokens_of(server, allowed_token_ids=allowed, max_tokens=4) == expected


@pytest.mark.parametrize("word", ["Paris", "of France is"])
def test_a_bad_word_is_not_written(server, reference, word):
    assert word in reply_to(server)["choices"][0]["message"]["content"]
    banned = [reference.tokenizer.encode(text) for text in (word, f" {word}")]
    expected = reference.greedy(QUESTION, 10, bad_words_ids=banned)
    assert tokens_of(server, bad_words=[word]) == expected


def test_prompt_logprobs_have_each_tokens_rank_and_alternatives(server, reference):
    reply, prompt = reply_to(server, prompt_logprobs=2, max_tokens=1), reference.prompt(QUESTION)
    first, *positions = reply["prompt_logprobs"]
    assert (first, reply["prompt_token_ids"]) == (None, prompt)
    for token, found, row in zip(prompt[1:], positions, reference.logprobs(prompt), strict=False):
        assert {*map(int, found)} == {token, *row.topk(2).indices.tolist()}
        for other, entry in found.items():
            assert entry["logprob"] == pytest.approx(float(row[int(other)]), abs=2e-3)
            assert entry["rank"] == pytest.approx(int((row >= row[int(other)]).sum()), rel=0.01)


def test_a_long_input_is_truncated_as_sentence_transformers_does(server):
    model, text = SentenceTransformer(EMBEDDER), " ".join(map(str, range(900)))
    model.max_seq_length = 20
    body = {"model": "minilm", "input": text, "truncate_prompt_tokens": 20}
    reply = server.http.post("/v1/embeddings", json=body).raise_for_status().json()
    assert reply["data"][0]["embedding"] == pytest.approx(model.encode(text).tolist(), abs=1e-4)

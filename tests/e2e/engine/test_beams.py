"""Compares beam search with exhaustive scoring, and with transformers' own beam search."""

import pytest
import torch

from tests.e2e.engine.conftest import CATALOGUE
from tests.e2e.scoring import TOLERANCE, assert_are_the_best, score_exhaustively
from tests.replies import completion_reply

PROMPT = "Item:"


def brute_force(reference, ids):
    return score_exhaustively(reference.model, reference.tokenizer, PROMPT, ids)


def retrieve(server, partition, width):
    body = {"model": "m", "prompt": PROMPT, "partition": partition, "beam_width": width}
    data = server.http.post("/v1/retrieve", json=body).raise_for_status().json()["data"]
    return {item["semantic_id"]: item["score"] for item in data}


def test_as_wide_as_the_catalogue_it_equals_brute_force(server, reference):
    assert len(CATALOGUE["digits"]) == 64
    found, expected = retrieve(server, "digits", 64), brute_force(reference, CATALOGUE["digits"])
    assert_are_the_best(found, expected, 64)


def test_a_narrow_beam_over_many_candidates(server, reference):
    firsts = {reference.tokenizer.encode(word)[0] for word in CATALOGUE["words"]}
    assert len(firsts) > 128
    found = retrieve(server, "words", 4)
    assert len(found) == 4
    assert set(found) < set(CATALOGUE["words"])
    assert found == pytest.approx(brute_force(reference, list(found)), abs=TOLERANCE)


@pytest.mark.parametrize(("width", "penalty", "tokens"), [(4, 1, 8), (3, 0, 10), (24, 2, 3)])
def test_without_a_catalogue_it_agrees_with_transformers(server, reference, width, penalty, tokens):
    prompt = reference.prompt("Say only: yes")
    output = reference.model.generate(
        torch.tensor([prompt]),
        do_sample=False,
        num_beams=width,
        num_return_sequences=3,
        length_penalty=float(penalty),
        max_new_tokens=tokens,
        return_dict_in_generate=True,
        output_scores=True,
    )
    body = {"prompt": prompt, "beam_width": width, "length_penalty": penalty, "max_tokens": tokens}
    reply = completion_reply(
        server.http.post("/v1/completions", json=body | {"model": "m", "n": 3})
    )
    assert [c.text for c in reply.choices] == [
        reference.text(s[len(prompt) :]) for s in output.sequences
    ]
    lengths = (output.beam_indices >= 0).sum(1)
    sums = (output.sequences_scores * lengths**penalty).tolist()
    assert [choice.score for choice in reply.choices] == pytest.approx(sums, abs=5e-3)

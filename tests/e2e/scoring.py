"""Scores IDs with plain transformers, as a reference for the server's beam search."""

import pytest
import torch

# How far a sum of float32 log probabilities may move with the CPU and the make-up of the batch.
TOLERANCE = 2e-3


@torch.no_grad()
def score_exhaustively(model, tokenizer, prompt, ids):
    """Returns the log probability that each ID, and then the end token, follows `prompt`."""
    start = tokenizer.encode(prompt)
    rows = [[*start, *tokenizer.encode(text), tokenizer.eos_token_id] for text in ids]
    padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
    logprobs = model(padded).logits.log_softmax(-1)
    return {
        text: sum(float(logprobs[n, at - 1, row[at]]) for at in range(len(start), len(row)))
        for n, (text, row) in enumerate(zip(ids, rows, strict=True))
    }


def assert_are_the_best(found, reference, count):
    """Checks that `found` has the best `count` IDs of `reference`, in order, with their scores.

    IDs whose scores differ only by rounding may change places, also across the cut.
    """
    scores = list(found.values())
    assert found == pytest.approx({text: reference[text] for text in found}, abs=TOLERANCE)
    assert scores == sorted(scores, reverse=True)
    assert scores == pytest.approx(sorted(reference.values(), reverse=True)[:count], abs=TOLERANCE)

import pytest
import torch

from llmserve.protocol.tasks import Generate, Sampling
from llmserve.tokenization.vocabulary import Vocabulary
from llmserve.worker.engines.transformers.sampler import Sampler
from tests.unit.toys import END, decoded, toy_card

VOCABULARY = Vocabulary(toy_card())


def generate(probabilities, count, prompt=(9,), grammar=None, logprobs=None, **sampling):
    logits = torch.full([VOCABULARY.size], -50.0)
    logits[list(probabilities)] = torch.tensor(list(probabilities.values())).log()
    task = Generate(list(prompt), count, Sampling(**sampling), grammar, logprobs)
    sampler = Sampler(task, VOCABULARY)
    deltas = [sampler.next(logits)]
    while not deltas[-1].is_last:
        deltas.append(sampler.next(logits))
    return deltas


def tokens(*args, **kwargs):
    return [token for delta in generate(*args, **kwargs) for token in delta.tokens]


FOUR = {0: 0.4, 1: 0.3, 2: 0.2, 3: 0.1}


@pytest.mark.parametrize(
    ("sampling", "possible"),
    [
        ({}, {0, 1, 2, 3}),
        ({"temperature": 0}, {0}),
        ({"temperature": 1e-30}, {0}),
        ({"top_p": 0}, {0}),
        ({"top_p": 0.6}, {0, 1}),
        ({"top_p": 0.75}, {0, 1, 2}),
        ({"top_k": 2}, {0, 1}),
        ({"top_k": 2, "top_p": 0.5}, {0}),
        ({"min_p": 0.4}, {0, 1, 2}),
        ({"logit_bias": {0: -100, 1: -100}}, {2, 3}),
    ],
)
def test_which_tokens_can_be_drawn(sampling, possible):
    assert set(tokens(FOUR, 100, seed=1, **sampling)) == possible


def test_a_seed_repeats_and_no_seed_does_not():
    assert tokens(FOUR, 40, seed=1) == tokens(FOUR, 40, seed=1) != tokens(FOUR, 40, seed=2)
    assert tokens(FOUR, 40) != tokens(FOUR, 40)


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        ({"presence_penalty": 2}, [0, 1, 2, 3, 0, 0]),
        ({"frequency_penalty": 2}, [0, 1, 2, 3, 0, 1]),
        ({"repetition_penalty": 9}, [1, 2, 3, 0, 0, 0]),  # The only one that counts the prompt.
    ],
)
def test_penalties(penalty, expected):
    assert tokens(FOUR, 6, prompt=[0], temperature=0, **penalty) == expected


def test_where_a_sequence_ends():
    eager = {END: 0.9, 1: 0.1}
    assert generate(eager, 1, temperature=0)[-1].finish == "stop"
    assert tokens(eager, 5, temperature=0, min_tokens=2) == [1, 1, END]
    assert generate(eager, 3, temperature=0, ignore_eos=True)[2].finish == "length"


def test_a_grammar_overrides_the_model():
    assert decoded(VOCABULARY, tokens(FOUR, 9, grammar='start: "xyz"')) == "xyz<|end|>"


def test_log_probabilities_are_the_models_own():
    (delta,) = generate(FOUR, 1, logprobs=1, temperature=0.1, logit_bias={3: 100})
    (score,) = delta.logprobs
    assert (delta.tokens, score.logprob) == ([3], pytest.approx(-2.3026, abs=1e-3))
    assert score.top_logprobs == [(0, pytest.approx(-0.9163, abs=1e-3))]


def test_broken_logits_are_a_failure_not_a_token():
    assert generate({0: float("nan")}, 1)[0].failure

"""Times the work that is done with chat templates: on each request, and when a model loads."""

import json
import time

import msgspec

from benchmarks.report import Bench, ratios
from benchmarks.requests import prose
from llmserve.api.openai.chat import ChatBody
from llmserve.api.parsing import parse
from llmserve.backends.cards import card_from_files
from llmserve.chat.template import load_templates
from llmserve.repository.profile import Profile
from llmserve.routing.balancer import BalancerOptions
from llmserve.routing.text_model import PromptOptions, TextModel
from llmserve.tokenization.vocabulary import Vocabulary
from tests.e2e.harness import MODEL
from tests.formats import corpus
from tests.formats.families import FAMILIES, SMOLLM3

_TURNS = 50


def conversation(bench: Bench) -> None:
    card = card_from_files(Profile(names=["m"], tokenizer=MODEL, context_length=10**5), "none")
    watching, fresh = (TextModel(card, 1, PromptOptions(), BalancerOptions()) for _ in range(2))
    for model in (watching, fresh):
        model.vocabulary.accelerate()
    warm, cold = [], []
    for seed in range(bench.rounds):
        messages = [
            {"role": role, "content": prose(words, hash((seed, turn, words)))}
            for turn in range(_TURNS)
            for role, words in (("user", 40), ("assistant", 160))
        ][:-1]
        _prepare(watching, messages[:-2])
        seconds, tokens = _prepare(watching, messages)
        warm.append(seconds * 1000)
        seconds, from_cold = _prepare(fresh, messages)
        cold.append(seconds * 1000)
        assert tokens == from_cold
    bench.show(f"Preparing turn {_TURNS} ({len(tokens):,} tokens) from cold, ms", cold)
    bench.show("After the turn before ÷ from cold", ratios(warm, cold), at_most=0.33)


def formats(bench: Bench) -> None:
    """Each template is loaded once, because a second load would find it compiled."""
    profile = Profile(names=["m"], tokenizer=SMOLLM3.template, context_length=10**5)
    card = card_from_files(profile, "none")
    vocabulary = Vocabulary(card)
    vocabulary.llguidance_tokenizer  # noqa: B018 (a model builds this whatever its template)
    seconds = []
    for family in FAMILIES:
        tokenizer = card.tokenizer.with_template(corpus.template(family.template))
        start = time.perf_counter()
        load_templates(
            msgspec.structs.replace(card, tokenizer=tokenizer), vocabulary, "auto", "auto"
        )
        seconds.append(time.perf_counter() - start)
    bench.show(
        f"Deriving and testing a format, over {len(seconds)} families, s", seconds, at_most=1
    )


def _prepare(model: TextModel, messages: list[dict[str, str]]) -> tuple[float, list[int]]:
    raw = json.dumps({"model": "m", "messages": messages}).encode()
    start = time.process_time()
    job, _ = parse(raw, ChatBody, ignore_unknown=False).prepare(model)
    return time.process_time() - start, job.tasks[0].prompt

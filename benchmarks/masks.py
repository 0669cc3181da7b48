"""Times the token mask that an engine computes at each step of a reply that may call tools."""

import asyncio
import json
import time
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from benchmarks.report import Bench, ratios
from llmserve.api.openai.chat import ChatBody
from llmserve.api.parsing import parse
from llmserve.backends.cards import card_from_files
from llmserve.constraints.compiler_pool import with_compiler
from llmserve.constraints.grammar import NO_FORCING, matcher_for
from llmserve.protocol.card import ALL_FEATURES
from llmserve.repository.profile import Profile
from llmserve.routing.balancer import BalancerOptions
from llmserve.routing.text_model import PromptOptions, TextModel
from llmserve.tokenization.vocabulary import Vocabulary
from tests.e2e.harness import MODEL

_ROOT = Path(__file__).parents[1]
_ANY_TEXT = "start: /(?s:.*)/" + NO_FORCING
_TEXTS = {"prose": "docs/architecture.md", "HTML": "llmserve/api/page.html"}
_MODELS = {
    "Granite 4": "ibm-granite/granite-4.0-350m",
    "SmolLM3": "HuggingFaceTB/SmolLM3-3B",
    "the generic format": MODEL,
}
_PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
_TOOLS = [
    {"type": "function", "function": {"name": f"tool_{n}", "parameters": _PARAMETERS}}
    for n in range(20)
]


def masks(bench: Bench) -> None:
    for name, source in _MODELS.items():
        vocabulary, grammar = _grammar_of(source)
        for kind, path in _TEXTS.items():
            tokens = vocabulary.encode_rendered((_ROOT / path).read_text())[:1500]
            trials = {
                g: partial(_microseconds, vocabulary, g, tokens) for g in (grammar, _ANY_TEXT)
            }
            ours, floor = bench.in_turns(trials).values()
            bench.show(f"Mask per token of {kind}, {name}, µs", ours)
            bench.show("The same ÷ a grammar that allows any text", ratios(ours, floor))


def _grammar_of(source: str) -> tuple[Vocabulary, str]:
    card = card_from_files(Profile(names=["m"], tokenizer=source, context_length=10**5), "none")
    model = TextModel(replace(card, features=ALL_FEATURES), 1, PromptOptions(), BalancerOptions())
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "tools": _TOOLS}
    request = parse(json.dumps(body).encode(), ChatBody, ignore_unknown=False)
    job, _ = asyncio.run(with_compiler(partial(request.prepare, model)))
    return model.vocabulary, job.tasks[0].grammar or ""


def _microseconds(vocabulary: Vocabulary, grammar: str, tokens: list[int]) -> float:
    matcher, start = matcher_for(grammar, vocabulary), time.thread_time()
    for token in tokens:
        matcher.compute_bitmask()
        assert matcher.consume_token(token), matcher.get_error()
    return (time.thread_time() - start) * 1e6 / len(tokens)

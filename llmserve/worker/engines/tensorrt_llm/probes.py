"""Tests each feature on the loaded model, since TensorRT-LLM accepts fields that it then ignores.

What it honours depends on its release, its sampler and its kind of speculation. The probes use
values far outside the API's ranges, so that their verdicts hold for any model.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from llmserve.constraints.grammar import NO_FORCING, json_rule
from llmserve.logs import log
from llmserve.protocol.card import Feature, ModelCard
from llmserve.protocol.delta import Delta, error_for
from llmserve.protocol.errors import ServingError
from llmserve.protocol.tasks import Generate, Sampling
from llmserve.worker.engines.base import Engine
from llmserve.worker.engines.withdrawal import withdraw

_TOKENS = 8
_OVERWHELMING = 1000.0
_GREEDY = Sampling(temperature=0, ignore_eos=True)
_NEARLY_UNIFORM = Sampling(temperature=100, top_k=20, ignore_eos=True)
_SCHEMA = {"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
_IGNORED = "TensorRT-LLM ignores it with this sampler"


class Prober:
    def __init__(self, engine: Engine, tokenizer: Any) -> None:
        self._engine = engine
        self._tokenizer = tokenizer
        self._prompt: list[int] = tokenizer.encode("Hello", add_special_tokens=False)

    async def run(self, sampling: Sampling = _GREEDY, length: int = _TOKENS, **task: Any) -> Delta:
        """Returns a whole reply as one delta, or raises the `ServingError` that ended it."""
        deltas: asyncio.Queue[Delta] = asyncio.Queue()
        self._engine.start(Generate(self._prompt, length, sampling, **task), deltas.put_nowait)
        whole = Delta([])
        while not whole.finish:
            if (delta := await deltas.get()).failure:
                raise error_for(delta)
            whole.tokens += delta.tokens
            whole.logprobs = [*(whole.logprobs or ()), *(delta.logprobs or ())]
            whole.finish = delta.finish
        return whole

    async def samples(self) -> bool:
        return await self._differ(_NEARLY_UNIFORM, _NEARLY_UNIFORM)

    async def seed(self) -> bool:
        one, two = (replace(_NEARLY_UNIFORM, seed=seed) for seed in (1, 2))
        return await self._differ(one, two) and not await self._differ(one, one)

    async def min_p(self) -> bool:
        only_the_best = replace(_NEARLY_UNIFORM, min_p=1)
        return not await self._differ(only_the_best, only_the_best)

    async def penalty(self, name: str, reward: float) -> bool:
        penalised = await self.run(replace(_GREEDY, **{name: _OVERWHELMING}))
        rewarded = await self.run(replace(_GREEDY, **{name: reward}))
        return len(set(penalised.tokens)) == _TOKENS and len(set(rewarded.tokens)) <= _TOKENS // 2

    async def logit_bias(self) -> bool:
        token = self._engine.card.end_tokens[0]
        reply = await self.run(replace(_GREEDY, logit_bias={token: _OVERWHELMING}), 3)
        return reply.tokens == [token] * 3

    async def grammar(self) -> bool:
        grammar = f"start: {json_rule({'type': 'object', **_SCHEMA})}{NO_FORCING}"
        reply = await self.run(Sampling(temperature=0), 16, grammar=grammar)
        # llguidance 0.7 takes the separators' patterns for text, and so writes `{"a": ?1}`.
        text = self._tokenizer.decode(reply.tokens[:-1]).strip()
        return reply.finish == "stop" and bool(re.fullmatch(r'\{"a": ?1\}', text))

    async def logits(self) -> bool:
        reply = await self.run(length=1, logprobs=self._engine.card.max_logprobs)
        assert reply.logprobs
        return reply.logprobs[0].logprob == reply.logprobs[0].top_logprobs[0][1]

    async def logprobs(self) -> bool:
        reply = await self.run(length=3, logprobs=2)
        has_alternatives = all(len(each.top_logprobs) == 2 for each in reply.logprobs or ())
        return has_alternatives and await self.logits()  # Those fill the sampler's gaps.

    async def _differ(self, first: Sampling, second: Sampling) -> bool:
        return (await self.run(first)).tokens != (await self.run(second)).tokens


class _Probe(NamedTuple):
    features: tuple[Feature, ...]
    passes: Callable[[Prober], Awaitable[bool]]
    reason: str = _IGNORED


def _penalty(name: Feature, reward: float) -> _Probe:
    return _Probe((name,), partial(Prober.penalty, name=name, reward=reward))


_PROBES = (
    _Probe(
        ("grammar",),
        Prober.grammar,
        "TensorRT-LLM did not enforce a schema: its environment needs llguidance 1.7",
    ),
    _Probe(("seed",), Prober.seed),
    _Probe(("min_p",), Prober.min_p),
    _penalty("repetition_penalty", 1 / _OVERWHELMING),
    _penalty("presence_penalty", -_OVERWHELMING),
    _penalty("frequency_penalty", -_OVERWHELMING),
    _Probe(("logit_bias",), Prober.logit_bias),
    _Probe(("logprobs", "top_logprobs"), Prober.logprobs, "this sampler does not report them"),
)


async def proved_card(prober: Prober, card: ModelCard) -> ModelCard:
    """Returns the card without the features that fail their probes."""
    for probe in _PROBES:
        if card.features.issuperset(probe.features) and not await _passes(probe.passes(prober)):
            card = withdraw(card, probe.features, probe.reason)
    if card.max_logprobs and not await _passes(prober.logits()):
        log.warning("%s: beam search is off: TensorRT-LLM returns no logits", card.names[0])
        card = replace(card, max_logprobs=0)
    return card


async def _passes(probe: Awaitable[bool]) -> bool:
    try:
        return await probe
    except ServingError:
        return False

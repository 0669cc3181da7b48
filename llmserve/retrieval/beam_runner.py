"""Runs a beam search on a model: a step at a time from here, or whole inside the backend."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from llmserve.protocol.card import ModelCard
from llmserve.protocol.delta import Beam, Cancel, Emit, last_delta
from llmserve.protocol.errors import Unsupported
from llmserve.protocol.tasks import BeamSearch, Generate, Origin, Sampling, Task
from llmserve.retrieval.beam_search import Search
from llmserve.retrieval.catalogue import Catalogue
from llmserve.tokenization.vocabulary import Vocabulary

MAX_BEAM_WIDTH = 128

_MAX_CANDIDATES = 128  # This is vLLM's limit for one request.
_GREEDY = Sampling(temperature=0)

Allowed = Callable[[list[int]], list[int]]
"""Returns the tokens that may follow a beam's tokens."""

Charge = Callable[[int, int], None]
"""Adds to a request's prompt tokens and generated tokens, as the work is given to the engine."""


class SearchableModel(Protocol):
    name: str
    card: ModelCard
    vocabulary: Vocabulary
    adapter: str | None
    catalogue: Catalogue | None
    search_slots: asyncio.Semaphore

    def start(self, task: Task, emit: Emit) -> Cancel: ...


def check_width(model: SearchableModel, width: int, *, confined: bool) -> None:
    card = model.card
    # A search of a catalogue names its candidates, so a wider beam only takes more requests.
    stepwise = MAX_BEAM_WIDTH if confined else card.max_logprobs - len(card.end_tokens)
    widest = stepwise if card.max_logprobs else card.max_beam_width
    if widest < 1:
        raise Unsupported("beam_width", f"the {card.engine} engine cannot search for this model")
    if width > widest:
        raise Unsupported("beam_width", f"this model's widest beam is {widest}")


@dataclass(frozen=True)
class BeamRun:
    model: SearchableModel
    prompt: list[int]
    search: Search
    origin: Origin
    charge: Charge
    allowed: Allowed | None = None
    """A backend's own search ignores this, so its beams are filtered afterwards."""

    async def beams(self) -> list[Beam]:
        self.charge(len(self.prompt), 0)
        if self.model.card.max_logprobs:
            return await self.search.run(self._expand)
        search = self.search
        task = BeamSearch(
            self.prompt,
            search.max_tokens,
            search.width,
            search.length_penalty,
            Sampling(temperature=search.temperature or 1, seed=search.seed),
            adapter=self.model.adapter,
            origin=self.origin,
        )
        # Nothing tells how far an abandoned search got, so it pays for all that it could have done.
        self.charge(0, search.width * search.max_tokens)
        delta = await last_delta(self.model.start, task)
        steps = max((len(beam.tokens) for beam in delta.beams or ()), default=0)
        self.charge(0, search.width * (steps - search.max_tokens))
        return sorted(delta.beams or (), key=search.normalised_score, reverse=True)

    async def _expand(self, tokens: list[int]) -> Sequence[tuple[int, float]]:
        if not self.allowed:
            # This many hold all that could be among the best, even if some end their beams.
            return await self._score(tokens, self.search.width + len(self.search.end_tokens), None)
        allowed, size = self.allowed(tokens), min(_MAX_CANDIDATES, self.model.card.max_logprobs)
        scores: list[tuple[int, float]] = []
        for start in range(0, len(allowed), size):
            scores += await self._score(tokens, None, allowed[start : start + size])
        return scores

    async def _score(
        self, tokens: list[int], top_logprobs: int | None, candidates: list[int] | None
    ) -> list[tuple[int, float]]:
        task = Generate(
            self.prompt + tokens,
            max_tokens=1,
            sampling=_GREEDY,
            logprobs=top_logprobs,
            adapter=self.model.adapter,
            origin=self.origin,
            logprob_token_ids=candidates,
        )
        async with self.model.search_slots:
            self.charge(0, 1)
            delta = await last_delta(self.model.start, task)
        assert delta.logprobs
        return delta.logprobs[0].top_logprobs

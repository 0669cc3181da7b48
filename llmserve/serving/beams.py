"""Running a beam search on a model: ours, a step at a time, or the backend's own."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llmserve.generation.beams import Search
from llmserve.generation.delta import Beam, Delta
from llmserve.generation.errors import Unsupported
from llmserve.generation.request import Origin, Request, Sampling
from llmserve.serving.model import ServedModel
from llmserve.serving.run import error_for

WIDEST_BEAM = 128

_MOST_CANDIDATES = 128  # vLLM's limit for one request.
_GREEDY = Sampling(temperature=0)

Allowed = Callable[[list[int]], list[int]]
"""The tokens that may follow these."""


def check_width(model: ServedModel, width: int, *, confined: bool) -> None:
    card = model.card
    # Confined, a request names its candidates, and a wide beam only takes more requests.
    ours = WIDEST_BEAM if confined else card.most_scores - len(card.end_tokens)
    widest = ours if card.most_scores else card.own_beam_width
    if widest < 1:
        raise Unsupported("beam_width", f"the {card.engine} engine cannot search for this model")
    if width > widest:
        raise Unsupported("beam_width", f"this model's widest beam is {widest}")


@dataclass(frozen=True)
class BeamRun:
    model: ServedModel
    prompt: list[int]
    search: Search
    origin: Origin
    allowed: Allowed | None = None
    """A backend's own search knows nothing of this."""

    async def beams(self) -> list[Beam]:
        if self.model.card.most_scores:
            return await self.search.run(self._expand)
        search = self.search
        delta = await self._ask(
            Request(
                self.prompt,
                search.max_tokens,
                Sampling(temperature=search.temperature or 1, seed=search.seed),
                adapter=self.model.adapter,
                origin=self.origin,
                beam_width=search.width,
                length_penalty=search.length_penalty,
            )
        )
        return sorted(delta.beams or (), key=search.merit, reverse=True)

    async def _expand(self, tokens: list[int]) -> Sequence[tuple[int, float]]:
        if not self.allowed:
            # Any that could be among the best of all, whether or not those end their beams.
            return await self._score(tokens, self.search.width + len(self.search.end_tokens), None)
        allowed, most = self.allowed(tokens), min(_MOST_CANDIDATES, self.model.card.most_scores)
        scores: list[tuple[int, float]] = []
        for start in range(0, len(allowed), most):
            scores += await self._score(tokens, None, allowed[start : start + most])
        return scores

    async def _score(
        self, tokens: list[int], likeliest: int | None, candidates: list[int] | None
    ) -> list[tuple[int, float]]:
        request = Request(
            self.prompt + tokens,
            max_tokens=1,
            sampling=_GREEDY,
            logprobs=likeliest,
            adapter=self.model.adapter,
            origin=self.origin,
            candidates=candidates,
        )
        async with self.model.search_slots:
            delta = await self._ask(request)
        assert delta.scores
        return delta.scores[0].likeliest

    async def _ask(self, request: Request) -> Delta:
        deltas: asyncio.Queue[Delta] = asyncio.Queue()
        cancel = self.model.backend.start(request, deltas.put_nowait)
        try:
            delta = await deltas.get()
        finally:
            cancel()
        if delta.failure or delta.finish == "cancelled":
            raise error_for(delta)
        return delta

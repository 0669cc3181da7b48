"""Running a beam search on a model: ours, a step at a time, or the backend's own."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llmserve.inference.run import error_for
from llmserve.protocol.delta import Beam, Delta
from llmserve.protocol.errors import Unsupported
from llmserve.protocol.tasks import BeamSearch, Generate, Origin, Sampling, Task
from llmserve.retrieval.beam_search import Search
from llmserve.routing.text_model import TextModel

MAX_BEAM_WIDTH = 128

_MOST_CANDIDATES = 128  # vLLM's limit for one request.
_GREEDY = Sampling(temperature=0)

Allowed = Callable[[list[int]], list[int]]
"""The tokens that may follow these."""


def check_width(model: TextModel, width: int, *, confined: bool) -> None:
    card = model.card
    # Confined, a request names its candidates, and a wide beam only takes more requests.
    ours = MAX_BEAM_WIDTH if confined else card.max_logprobs - len(card.end_tokens)
    widest = ours if card.max_logprobs else card.max_beam_width
    if widest < 1:
        raise Unsupported("beam_width", f"the {card.engine} engine cannot search for this model")
    if width > widest:
        raise Unsupported("beam_width", f"this model's widest beam is {widest}")


@dataclass(frozen=True)
class BeamRun:
    model: TextModel
    prompt: list[int]
    search: Search
    origin: Origin
    allowed: Allowed | None = None
    """A backend's own search knows nothing of this."""

    async def beams(self) -> list[Beam]:
        if self.model.card.max_logprobs:
            return await self.search.run(self._expand)
        search = self.search
        delta = await self._ask(
            BeamSearch(
                self.prompt,
                search.max_tokens,
                search.width,
                search.length_penalty,
                Sampling(temperature=search.temperature or 1, seed=search.seed),
                adapter=self.model.adapter,
                origin=self.origin,
            )
        )
        return sorted(delta.beams or (), key=search.merit, reverse=True)

    async def _expand(self, tokens: list[int]) -> Sequence[tuple[int, float]]:
        if not self.allowed:
            # Any that could be among the best of all, whether or not those end their beams.
            return await self._score(tokens, self.search.width + len(self.search.end_tokens), None)
        allowed, most = self.allowed(tokens), min(_MOST_CANDIDATES, self.model.card.max_logprobs)
        scores: list[tuple[int, float]] = []
        for start in range(0, len(allowed), most):
            scores += await self._score(tokens, None, allowed[start : start + most])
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
            delta = await self._ask(task)
        assert delta.logprobs
        return delta.logprobs[0].top_logprobs

    async def _ask(self, task: Task) -> Delta:
        deltas: asyncio.Queue[Delta] = asyncio.Queue()
        cancel = self.model.backend.start(task, deltas.put_nowait)
        try:
            delta = await deltas.get()
        finally:
            cancel()
        if delta.failure or delta.finish == "cancelled":
            raise error_for(delta)
        return delta

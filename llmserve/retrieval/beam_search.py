"""Runs beam search by the rules of transformers, over any function that scores next tokens."""

import asyncio
import math
import random
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass

from llmserve.protocol.delta import Beam

Expand = Callable[[list[int]], Awaitable[Sequence[tuple[int, float]]]]
"""Maps a beam's tokens to the tokens that may follow, each with its raw log probability."""


@dataclass(frozen=True)
class Search:
    width: int
    max_tokens: int
    end_tokens: Collection[int]
    length_penalty: float = 0
    temperature: float = 0
    """Above 0, the beams to keep are sampled. Their scores are not changed."""
    seed: int | None = None
    keep_all_finished: bool = False
    """Keeps a finished beam that is outside its step's top `width`, which transformers drops."""

    def normalised_score(self, beam: Beam) -> float:
        return beam.score / math.pow(max(1, len(beam.tokens)), self.length_penalty)

    async def run(self, expand: Expand) -> list[Beam]:
        """Returns up to `width` beams, best first. A finished beam includes its end token."""
        running, rng = [Beam([], 0)], random.Random(self.seed)
        finished: list[Beam] = []

        def sampling_key(candidate: tuple[float, Beam, int]) -> float:
            gumbel = -math.log(rng.expovariate(1) or 1) if self.temperature else 0
            return candidate[0] + self.temperature * gumbel

        for length in range(1, self.max_tokens + 1):
            expansions = await _expand_all(expand, running)
            candidates = [
                (beam.score + logprob, beam, token)
                for beam, next_tokens in zip(running, expansions, strict=True)
                for token, logprob in next_tokens
            ]
            running = []
            candidates.sort(key=sampling_key, reverse=True)
            for rank, (score, beam, token) in enumerate(candidates):
                if token not in self.end_tokens and length < self.max_tokens:
                    if len(running) < self.width:
                        running.append(Beam([*beam.tokens, token], score))
                elif rank < self.width or self.keep_all_finished:
                    finished.append(Beam([*beam.tokens, token], score))
            finished = sorted(finished, key=self.normalised_score, reverse=True)[: self.width]
            best = max(map(self.normalised_score, running), default=None)
            if best is None or (
                len(finished) == self.width and best <= self.normalised_score(finished[-1])
            ):
                break
        return finished


async def _expand_all(expand: Expand, beams: list[Beam]) -> list[Sequence[tuple[int, float]]]:
    calls = [asyncio.ensure_future(expand(beam.tokens)) for beam in beams]
    try:
        return await asyncio.gather(*calls)
    finally:
        for call in calls:
            call.cancel()

"""Beam search over any way of scoring next tokens. Its rules are those of transformers."""

import asyncio
import math
import random
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass

from llmserve.protocol.delta import Beam

Expand = Callable[[list[int]], Awaitable[Sequence[tuple[int, float]]]]
"""From a beam's tokens to those that may follow, each with its raw log probability."""


@dataclass(frozen=True)
class Search:
    width: int
    max_tokens: int
    end_tokens: Collection[int]
    length_penalty: float = 0
    temperature: float = 0
    """Above 0, which beams survive is drawn at random. Their scores are not changed."""
    seed: int | None = None
    keeps_every_ending: bool = False
    """transformers drops an ending that is not among its step's best, even if it would win."""

    def merit(self, beam: Beam) -> float:
        return beam.score / math.pow(max(1, len(beam.tokens)), self.length_penalty)

    async def run(self, expand: Expand) -> list[Beam]:
        """Up to `width` beams, best first. One that has not been cut short has its end token."""
        running, chance = [Beam([], 0)], random.Random(self.seed)
        done: list[Beam] = []

        def promise(step: tuple[float, Beam, int]) -> float:
            gumbel = -math.log(chance.expovariate(1) or 1) if self.temperature else 0
            return step[0] + self.temperature * gumbel

        for length in range(1, self.max_tokens + 1):
            steps = [
                (beam.score + logprob, beam, token)
                for beam, options in zip(running, await _all(expand, running), strict=True)
                for token, logprob in options
            ]
            running = []
            for rank, (score, beam, token) in enumerate(sorted(steps, key=promise, reverse=True)):
                if token not in self.end_tokens and length < self.max_tokens:
                    if len(running) < self.width:
                        running.append(Beam([*beam.tokens, token], score))
                elif rank < self.width or self.keeps_every_ending:
                    done.append(Beam([*beam.tokens, token], score))
            done = sorted(done, key=self.merit, reverse=True)[: self.width]
            best_hope = max(map(self.merit, running), default=None)
            if best_hope is None or (len(done) == self.width and best_hope <= self.merit(done[-1])):
                break
        return done


async def _all(expand: Expand, beams: list[Beam]) -> list[Sequence[tuple[int, float]]]:
    calls = [asyncio.ensure_future(expand(beam.tokens)) for beam in beams]
    try:
        return await asyncio.gather(*calls)
    finally:
        for call in calls:
            call.cancel()

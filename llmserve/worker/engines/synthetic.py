"""Implements the engine for load tests, which has a real tokenizer but no weights."""

import asyncio
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Annotated

import msgspec
from transformers import PreTrainedTokenizerFast

from llmserve.protocol.card import Feature
from llmserve.protocol.delta import Cancel, Delta, Emit
from llmserve.protocol.tasks import Generate
from llmserve.worker.checkpoint import CheckpointOptions, Positive, make_card
from llmserve.worker.engines.base import Engine
from llmserve.worker.engines.stats import Measured
from llmserve.worker.spec import LoadError, ModelSpec

_FILLER = " the quick brown fox jumps over the lazy dog"
# With one candidate for each token, any way of choosing among them is honoured.
_FEATURES: frozenset[Feature] = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "seed", "min_tokens", "ignore_eos", "special_tokens"}
)


class Options(CheckpointOptions):
    step_ms: Annotated[float, msgspec.Meta(ge=0)] = 20
    text: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    """Every reply is this text. Without it, filler runs to `max_tokens`."""
    max_num_seqs: Positive | None = None


async def load(spec: ModelSpec) -> Engine:
    if spec.adapters:
        raise LoadError("the synthetic engine cannot honour multi_lora.json: remove it")
    return Measured(SyntheticEngine(spec.parse("synthetic", Options)))


class SyntheticEngine:
    def __init__(self, options: Options) -> None:
        tokenizer = options.load_tokenizer(PreTrainedTokenizerFast)
        positions = options.read_json("config.json").get("max_position_embeddings")
        self.card = make_card(
            options,
            engine="synthetic",
            names=options.served_model_name,
            tokenizer=tokenizer,
            generation_config={"eos_token_id": options.read_generation_config()["eos_token_id"]},
            context_length=options.context_length(positions),
            vocab_size=len(tokenizer),
            # A replayed text is not constrained, but the frontend verifies it like any other.
            features=_FEATURES | {"grammar", "tools"} if options.text else _FEATURES,
        )
        self._options = options
        self._script = tokenizer.encode(options.text or _FILLER, add_special_tokens=False)
        self._live: dict[Iterator[Delta], Emit] = {}
        self._has_work = asyncio.Event()
        self._stepper = asyncio.create_task(self._run())

    @property
    def healthy(self) -> bool:
        return not self._stepper.done()

    def start(self, task: Generate, emit: Emit) -> Cancel:
        deltas = self._deltas(task)
        self._live[deltas] = emit
        self._has_work.set()
        return partial(self._live.pop, deltas, None)

    def close(self) -> None:
        self._stepper.cancel()

    def _deltas(self, task: Generate) -> Iterator[Delta]:
        sampling = task.sampling
        ends = self._options.text and not sampling.ignore_eos
        length = max(len(self._script), sampling.min_tokens) if ends else task.max_tokens
        for count, token in enumerate(itertools.islice(itertools.cycle(self._script), length), 1):
            yield Delta([token], "length" if count == task.max_tokens else None)
        yield Delta(self.card.end_tokens[:1], "stop")

    async def _run(self) -> None:
        loop = asyncio.get_running_loop()
        interval = self._options.step_ms / 1000
        while True:
            await self._has_work.wait()
            due = loop.time()
            while self._live:
                if interval:
                    # Counting from the last deadline keeps the steps' own time from adding up.
                    due = max(due + interval, loop.time())
                    await asyncio.sleep(due - loop.time())
                self._step()
            self._has_work.clear()

    def _step(self) -> None:
        for deltas, emit in list(itertools.islice(self._live.items(), self._options.max_num_seqs)):
            delta = next(deltas)
            if delta.is_last:
                del self._live[deltas]
            emit(delta)

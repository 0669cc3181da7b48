"""Implements the engine for load tests, which has a real tokenizer but no weights."""

import asyncio
import bisect
import itertools
from collections.abc import Iterator
from typing import Annotated, NamedTuple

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


class _Waiting(NamedTuple):
    priority: int
    deltas: Iterator[Delta]
    emit: Emit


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
            extensions=frozenset({"priority", "cache_salt"}),  # It has no cache to share.
        )
        self._options = options
        self._script = tokenizer.encode(options.text or _FILLER, add_special_tokens=False)
        self._live: dict[Iterator[Delta], Emit] = {}
        self._waiting: list[_Waiting] = []
        self._has_work = asyncio.Event()
        self._stepper = asyncio.create_task(self._run())

    @property
    def healthy(self) -> bool:
        return not self._stepper.done()

    def start(self, task: Generate, emit: Emit) -> Cancel:
        deltas = self._deltas(task)

        def cancel() -> None:
            if not self._live.pop(deltas, None) and self._waiting:
                self._waiting = [each for each in self._waiting if each.deltas is not deltas]

        waiting = _Waiting(task.priority, deltas, emit)
        bisect.insort(self._waiting, waiting, key=lambda each: each.priority)
        self._has_work.set()
        return cancel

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
            while self._live or self._waiting:
                if interval:
                    # Counting from the last deadline keeps the steps' own time from adding up.
                    due = max(due + interval, loop.time())
                    await asyncio.sleep(due - loop.time())
                self._step()
            self._has_work.clear()

    def _step(self) -> None:
        # As in vLLM, priority orders the waiting sequences, and takes no running one's place.
        limit = self._options.max_num_seqs
        room = limit - len(self._live) if limit else len(self._waiting)
        self._live |= {each.deltas: each.emit for each in self._waiting[:room]}
        del self._waiting[:room]
        for deltas, emit in list(self._live.items()):
            delta = next(deltas)
            if delta.is_last:
                del self._live[deltas]
            emit(delta)

"""Batches the tasks that take one forward pass each, which are embedding and scoring."""

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Generic, TypeVar

import torch

from llmserve.logs import log
from llmserve.protocol.delta import Cancel, Delta, Emit, Prefill, failed
from llmserve.protocol.tasks import Embed, Score

_Task = TypeVar("_Task", Embed, Score)


class PoolingEngine(ABC, Generic[_Task]):
    """Runs tasks in the order of their arrival. `max_tokens` counts a batch's padding too."""

    def __init__(self, max_tasks: int, max_tokens: int) -> None:
        self._max_tasks, self._max_tokens = max_tasks, max_tokens
        self._keys = itertools.count()
        self._live: dict[int, tuple[_Task, Emit]] = {}
        self._has_work = asyncio.Event()
        self._worker = asyncio.create_task(self._run())

    @abstractmethod
    def _forward(self, tasks: list[_Task]) -> list[Prefill]:
        """Runs one batch, in a thread."""

    @property
    def healthy(self) -> bool:
        return not self._worker.done()

    def start(self, task: _Task, emit: Emit) -> Cancel:
        key = next(self._keys)
        self._live[key] = task, emit
        self._has_work.set()
        return partial(self._live.pop, key, None)

    def close(self) -> None:
        self._worker.cancel()

    async def _run(self) -> None:
        while await self._has_work.wait():
            if not (batch := self._next_batch()):
                self._has_work.clear()
                continue
            try:
                results = await asyncio.to_thread(self._forward, list(batch.values()))
                deltas = [Delta([], "stop", prefill=result) for result in results]
            except Exception:
                log.exception("A batch failed")
                deltas = [failed("failed", "The engine failed to run the model.")] * len(batch)
            for key, delta in zip(batch, deltas, strict=True):
                if waiting := self._live.pop(key, None):
                    waiting[1](delta)

    def _next_batch(self) -> dict[int, _Task]:
        batch: dict[int, _Task] = {}
        longest = 0
        for key, (task, _) in itertools.islice(self._live.items(), self._max_tasks):
            longest = max(longest, len(task.prompt))
            if batch and longest * (len(batch) + 1) > self._max_tokens:
                break
            batch[key] = task
        return batch


def padded(rows: Iterable[Sequence[int]], value: int = 0) -> torch.Tensor:
    tensors = [torch.tensor(list(row)) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)


def attention_mask(prompts: Iterable[Sequence[int]]) -> torch.Tensor:
    return padded([1] * len(prompt) for prompt in prompts)

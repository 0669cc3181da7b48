"""Embeds text with models in sentence-transformers' layout."""

import asyncio
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoModel

from llmserve.logs import log
from llmserve.protocol.delta import Cancel, Delta, Emit, Prefill, failed
from llmserve.protocol.tasks import Embed
from llmserve.worker.engines.transformers.options import Options
from llmserve.worker.spec import LoadError

# Each function pools one text's token vectors. A mode has a newer and an older name.
_POOLING: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    **dict.fromkeys(["mean", "mean_tokens"], lambda vectors: vectors.mean(0)),
    **dict.fromkeys(["max", "max_tokens"], lambda vectors: vectors.amax(0)),
    **dict.fromkeys(["cls", "cls_token"], lambda vectors: vectors[0]),
    "lasttoken": lambda vectors: vectors[-1],
}


class EmbeddingEngine:
    def __init__(self, options: Options) -> None:
        self._pool, self._normalised = _read_modules(options)
        settings = options.read_json("sentence_bert_config.json")
        if settings.get("do_lower_case"):
            raise LoadError("the transformers engine cannot honour this model's 'do_lower_case'")
        self._options = options
        self._model = options.load_model(AutoModel)
        size = self._model.config.get_text_config().hidden_size
        length = settings.get("max_seq_length")
        self.card = options.card_for(self._model, length, embedding_size=size)
        self._keys = itertools.count()
        self._live: dict[int, tuple[list[int], Emit]] = {}
        self._has_work = asyncio.Event()
        self._worker = asyncio.create_task(self._run())

    @property
    def healthy(self) -> bool:
        return not self._worker.done()

    def start(self, task: Embed, emit: Emit) -> Cancel:
        key = next(self._keys)
        self._live[key] = task.prompt, emit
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
                deltas = await asyncio.to_thread(self._embed, list(batch.values()))
            except Exception:
                log.exception("A batch failed")
                deltas = [failed("failed", "The engine failed to embed.")] * len(batch)
            for key, delta in zip(batch, deltas, strict=True):
                if waiting := self._live.pop(key, None):
                    waiting[1](delta)

    def _next_batch(self) -> dict[int, list[int]]:
        batch: dict[int, list[int]] = {}
        longest = 0
        for key, (prompt, _) in itertools.islice(self._live.items(), self._options.max_num_seqs):
            longest = max(longest, len(prompt))
            if batch and longest * (len(batch) + 1) > self._options.max_num_batched_tokens:
                break
            batch[key] = prompt
        return batch

    @torch.inference_mode()
    def _embed(self, prompts: list[list[int]]) -> list[Delta]:
        rows = [torch.tensor(prompt) for prompt in prompts]
        pad = torch.nn.utils.rnn.pad_sequence
        hidden = self._model(
            input_ids=pad(rows, batch_first=True),
            attention_mask=pad([torch.ones_like(row) for row in rows], batch_first=True),
        ).last_hidden_state
        deltas = []
        for prompt, vectors in zip(prompts, hidden, strict=True):
            vector = self._pool(vectors[: len(prompt)].float())
            if self._normalised:
                vector = torch.nn.functional.normalize(vector, dim=0)
            embedding = vector.numpy().astype("<f4").tobytes()
            deltas.append(Delta([], "stop", prefill=Prefill(len(prompt), embedding=embedding)))
        return deltas


def _read_modules(options: Options) -> tuple[Callable[[torch.Tensor], torch.Tensor], bool]:
    modules = {step["type"].rpartition(".")[2]: step for step in options.read_json("modules.json")}
    if modules.keys() - {"Normalize"} != {"Transformer", "Pooling"}:
        raise LoadError(f"the transformers engine cannot run this pipeline: {', '.join(modules)}")
    config: dict[str, Any] = options.read_json(f"{modules['Pooling']['path']}/config.json")
    modes = [
        value if key == "pooling_mode" else key.removeprefix("pooling_mode_")
        for key, value in config.items()
        if key.startswith("pooling_mode") and value
    ]
    if len(modes) != 1 or str(modes[0]) not in _POOLING:
        raise LoadError(f"the transformers engine cannot pool by {modes}")
    return _POOLING[modes[0]], "Normalize" in modules

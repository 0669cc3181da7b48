"""Checks before a promotion: whether a version fits beside another, and whether it works."""

import asyncio
from pathlib import Path

from llmserve.backends.base import Backend
from llmserve.chat.conversation import Message
from llmserve.doctor.gpus import memory_fraction
from llmserve.inference.chat import Chat, prepare_chat
from llmserve.inference.embedding import prepare_embedding
from llmserve.inference.job import GenerationOptions, prepare_completion
from llmserve.protocol.delta import Delta, error_for
from llmserve.protocol.errors import Unavailable
from llmserve.protocol.tasks import Task
from llmserve.repository.reader import StoredModel, read_mapping
from llmserve.routing.text_model import TextModel
from llmserve.triton.tensors import parameters_of

_SECONDS = 120
_TOKENS = 8


def gpu_share(folder: Path, version: int) -> float:
    """Returns the fraction of each of its GPUs that a version takes, or 0 if it uses none."""
    model = StoredModel.read(folder)
    if model.is_engine:
        return memory_fraction(parameters_of(model.config), "kv_cache_free_gpu_mem_fraction")
    if llm_api := read_mapping(folder / str(version) / "model.yaml"):
        return memory_fraction(llm_api.get("kv_cache_config") or {}, "free_gpu_memory_fraction")
    if parameters_of(model.config).get("engine") in ("transformers", "synthetic"):
        return 0
    return memory_fraction(
        read_mapping(folder / str(version) / "model.json"), "gpu_memory_utilization"
    )


async def smoke_test(model: TextModel, backend: Backend) -> None:
    """Runs a real request on one replica, through the version's own tokenizer and template."""
    deltas: asyncio.Queue[Delta] = asyncio.Queue()
    cancel = backend.start(_task_for(model), deltas.put_nowait)
    try:
        async with asyncio.timeout(_SECONDS):
            while not (delta := await deltas.get()).is_last:
                pass
    except TimeoutError:
        raise Unavailable(f"It gave no reply in {_SECONDS} seconds.") from None
    finally:
        cancel()
    if delta.finish not in ("stop", "length"):
        raise error_for(delta)


def _task_for(model: TextModel) -> Task:
    if model.card.embedding_size:
        return prepare_embedding(model, ["Hello"], None)[0]
    options = GenerationOptions(max_tokens=_TOKENS)
    if model.template:
        return prepare_chat(model, Chat([Message("user", "Hello")]), options).tasks[0]
    return prepare_completion(model, ["Hello"], options).tasks[0]

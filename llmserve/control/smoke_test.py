"""Checks before a promotion: whether a version fits beside another, and whether it works."""

import asyncio
from pathlib import Path

from llmserve.backends.base import Backend
from llmserve.chat.conversation import Message
from llmserve.doctor.gpus import kv_cache_fraction, memory_fraction
from llmserve.inference.chat import Chat, prepare_chat
from llmserve.inference.embedding import prepare_embedding
from llmserve.inference.job import GenerationOptions, prepare_completion
from llmserve.inference.scoring import prepare_texts
from llmserve.protocol.delta import last_delta
from llmserve.protocol.errors import Unavailable
from llmserve.protocol.tasks import Task
from llmserve.repository.reader import StoredModel, read_mapping
from llmserve.routing.text_model import TextModel
from llmserve.triton.tensors import parameters_of
from llmserve.worker.engine_table import ENGINES

_SECONDS = 120
_TOKENS = 8


def gpu_share(folder: Path, version: int) -> float:
    """Returns the fraction of each of its GPUs that a version takes, or 0 if it uses none."""
    model = StoredModel.read(folder)
    if model.is_trtllm_engine:
        return memory_fraction(parameters_of(model.config), "kv_cache_free_gpu_mem_fraction")
    if llm_api := read_mapping(folder / str(version) / "model.yaml"):
        return memory_fraction(llm_api.get("kv_cache_config") or {}, "free_gpu_memory_fraction")
    engine = ENGINES.get(parameters_of(model.config).get("engine", "auto"))
    if engine and not engine.uses_gpu:
        return 0
    arguments = read_mapping(folder / str(version) / "model.json")
    if engine is ENGINES["tensorrt-llm"]:
        return kv_cache_fraction(arguments)
    return memory_fraction(arguments, "gpu_memory_utilization")


async def smoke_test(model: TextModel, backend: Backend) -> None:
    """Runs a real request on one replica, through the version's own tokenizer and template."""
    try:
        async with asyncio.timeout(_SECONDS):
            await last_delta(backend.start, _task_for(model))
    except TimeoutError:
        raise Unavailable(f"It gave no reply in {_SECONDS} seconds.") from None


def _task_for(model: TextModel) -> Task:
    if model.card.classifier:
        return prepare_texts(model, {"input": "Hello"})[0]
    if model.card.embedding_size:
        return prepare_embedding(model, ["Hello"], None)[0]
    options = GenerationOptions(max_tokens=_TOKENS)
    if model.templates:
        return prepare_chat(model, Chat([Message("user", "Hello")]), options).tasks[0]
    return prepare_completion(model, ["Hello"], options).tasks[0]

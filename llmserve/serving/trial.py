"""Whether a version can be loaded beside another, and whether it then works."""

import asyncio
from pathlib import Path

from llmserve.doctor.gpus import fraction
from llmserve.generation.conversation import Message
from llmserve.generation.delta import Delta
from llmserve.generation.errors import Unavailable
from llmserve.generation.request import Request
from llmserve.repository.reader import StoredModel, settings_in
from llmserve.serving.chat import Chat, prepare_chat
from llmserve.serving.embedding import prepare_embedding
from llmserve.serving.job import Options, prepare_completion
from llmserve.serving.model import ServedModel
from llmserve.serving.offering import Offer
from llmserve.serving.run import error_for
from llmserve.triton.tensors import parameters_of

_SECONDS = 120
_TOKENS = 8


def gpu_share(folder: Path, version: int) -> float:
    """How much of each of its GPUs a version takes, if it runs on any."""
    model = StoredModel.read(folder)
    if model.is_engine:
        return fraction(parameters_of(model.config), "kv_cache_free_gpu_mem_fraction")
    if llm_api := settings_in(folder / str(version) / "model.yaml"):
        return fraction(llm_api.get("kv_cache_config") or {}, "free_gpu_memory_fraction")
    if parameters_of(model.config).get("engine") in ("transformers", "synthetic"):
        return 0
    return fraction(settings_in(folder / str(version) / "model.json"), "gpu_memory_utilization")


async def prove(offer: Offer) -> None:
    """A real generation on one replica, through the version's own tokenizer and template."""
    deltas: asyncio.Queue[Delta] = asyncio.Queue()
    cancel = offer.backend.start(_request_for(offer.model), deltas.put_nowait)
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


def _request_for(model: ServedModel) -> Request:
    if model.card.embedding_size:
        return prepare_embedding(model, ["Hello"], None)[0]
    options = Options(max_tokens=_TOKENS)
    if model.template:
        return prepare_chat(model, Chat([Message("user", "Hello")]), options).requests[0]
    return prepare_completion(model, ["Hello"], options).requests[0]

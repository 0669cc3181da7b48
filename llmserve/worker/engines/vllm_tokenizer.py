"""Gives vLLM a tokenizer with which it can enforce grammars."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any

from vllm.config import ModelConfig
from vllm.tokenizers import cached_tokenizer_from_config

from llmserve.worker.checkpoint import CheckpointOptions
from llmserve.worker.fast_tokenizer import as_fast


def files_of(config: ModelConfig, names: list[str]) -> CheckpointOptions:
    """Returns the places from which vLLM takes the checkpoint and its tokenizer."""
    return CheckpointOptions(
        model=config.model,
        revision=config.revision,
        tokenizer=config.tokenizer,
        tokenizer_revision=config.tokenizer_revision,
        served_model_name=names,
    )


@contextlib.contextmanager
def tokenizer_for_grammars(config: ModelConfig) -> Iterator[dict[str, Any]]:
    """Points `config` at a converted tokenizer if it needs one. Start the engine in this block.

    vLLM can give llguidance only a fast tokenizer or Mistral's Tekken. With any other, a request
    that has a grammar is refused, or in 0.27 raises inside the engine's own process. The block
    gets the arguments that were changed.
    """
    tokenizer = cached_tokenizer_from_config(config)
    if hasattr(tokenizer, "backend_tokenizer") or getattr(tokenizer, "is_tekken", False):
        yield {}
        return
    with tempfile.TemporaryDirectory(prefix="llmserve-tokenizer-") as folder:
        as_fast(tokenizer, files_of(config, []).tokenizer_file).save_pretrained(folder)
        changes = {"tokenizer": folder, "tokenizer_revision": None, "tokenizer_mode": "hf"}
        for name, value in changes.items():
            setattr(config, name, value)
        yield changes

"""Reads a Hugging Face checkpoint's small files into a model card."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from transformers.utils.hub import cached_file

from llmserve.protocol.card import ModelCard, TokenizerCard
from llmserve.protocol.tasks import SAMPLING_RANGES, Sampling
from llmserve.worker.spec import LoadError

Positive = Annotated[int, msgspec.Meta(gt=0)]


class CheckpointOptions(msgspec.Struct, kw_only=True):
    """Holds the keys of `model.json` that every engine honours."""

    model: str
    served_model_name: list[str]
    revision: str | None = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    max_model_len: Positive | None = None

    def load_tokenizer(self, loader: Any, **kwargs: Any) -> Any:
        revision = self.tokenizer_revision or (None if self.tokenizer else self.revision)
        return loader.from_pretrained(self.tokenizer or self.model, revision=revision, **kwargs)

    def read_json(self, name: str) -> Any:
        """Returns one of the checkpoint's JSON files, or an empty dict if it is missing."""
        path = cached_file(
            self.model, name, revision=self.revision, _raise_exceptions_for_missing_entries=False
        )
        return json.loads(Path(path).read_bytes()) if path else {}

    def read_generation_config(self) -> dict[str, Any]:
        # Older checkpoints keep their end token only in config.json.
        ends = {"eos_token_id": self.read_json("config.json").get("eos_token_id")}
        return {**ends, **self.read_json("generation_config.json")}

    def context_length(self, trained: int | None) -> int:
        length = self.max_model_len or trained
        if length is None:
            raise LoadError("config.json gives no context length: set max_model_len")
        return length


def make_card(tokenizer: Any, generation_config: Mapping[str, Any], **fields: Any) -> ModelCard:
    """Returns a card with these `fields`, and those that the tokenizer and the config decide."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise LoadError("the model has no Hugging Face fast tokenizer (tokenizer.json)")
    template = tokenizer.chat_template
    special = tokenizer.special_tokens_map
    return ModelCard(
        end_tokens=_end_tokens(generation_config, tokenizer.eos_token_id),
        defaults=sampling_defaults(generation_config),
        tokenizer=TokenizerCard(
            zlib.compress(tokenizer.backend_tokenizer.to_str().encode(), level=1),
            {name: text for name, text in special.items() if isinstance(text, str)},
            template.get("default") if isinstance(template, dict) else template,
        ),
        **fields,
    )


def sampling_defaults(generation_config: Mapping[str, Any]) -> Sampling:
    given = {name: generation_config.get(name) for name in SAMPLING_RANGES}
    if generation_config.get("do_sample") is False:
        given["temperature"] = 0.0
    return msgspec.convert({k: v for k, v in given.items() if v is not None}, Sampling)


def _end_tokens(generation_config: Mapping[str, Any], tokenizer_end: int | None) -> list[int]:
    configured = generation_config.get("eos_token_id")
    ends = [tokenizer_end, *(configured if isinstance(configured, list) else [configured])]
    return [token for token in dict.fromkeys(ends) if token is not None]

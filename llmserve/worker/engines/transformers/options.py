"""Declares the keys of `model.json` that the transformers engine honours."""

from typing import Any, Literal

import transformers  # Its classes import torch, which `llmserve doctor` must not load.
from msgspec import field

from llmserve.protocol.card import ALL_FEATURES, NO_PREFIX_CACHE, TOKEN_FILTERS, ModelCard
from llmserve.worker.checkpoint import CheckpointOptions, Positive, make_card
from llmserve.worker.spec import LoadError


class Options(CheckpointOptions):
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is float32: most CPUs run a batch several times slower in half precision."""
    max_num_seqs: Positive = 64
    max_num_batched_tokens: Positive = 512
    enable_prefix_caching: bool | None = None
    override_generation_config: dict[str, Any] = field(default_factory=dict)
    mm_processor_kwargs: dict[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    enforce_eager: bool = True
    """Either value is honoured: false only permits graph capture."""
    tensor_parallel_size: Literal[1] = 1

    def load_model(self, loader: Any) -> Any:
        return loader.from_pretrained(
            self.model,
            revision=self.revision,
            dtype="float32" if self.dtype == "auto" else self.dtype,
            trust_remote_code=self.trust_remote_code,
        )

    def card_for(self, model: Any, usual_length: int | None = None, **fields: Any) -> ModelCard:
        config = model.config.get_text_config()
        limit = getattr(config, "max_position_embeddings", None)
        length = self.context_length(usual_length or limit)
        if limit and length > limit:
            raise LoadError(f"max_model_len is {length}, but the model has only {limit} positions")
        uncached = {NO_PREFIX_CACHE} if self.enable_prefix_caching is False else set()
        return make_card(
            self,
            engine="transformers",
            names=self.served_model_name,
            tokenizer=self.load_tokenizer(
                transformers.AutoTokenizer, trust_remote_code=self.trust_remote_code
            ),
            generation_config=self.read_generation_config() | self.override_generation_config,
            context_length=length,
            vocab_size=config.vocab_size,
            features=ALL_FEATURES,
            extensions=TOKEN_FILTERS | uncached,
            **fields,
        )

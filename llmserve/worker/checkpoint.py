"""Reads a Hugging Face checkpoint's small files into a model card."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from transformers.utils.hub import cached_file

from llmserve.protocol.card import Classifier, ModelCard, TokenizerCard
from llmserve.protocol.tasks import SAMPLING_RANGES, Sampling
from llmserve.worker.fast_tokenizer import TOKENIZER_ADVICE, as_fast
from llmserve.worker.spec import LoadError

Positive = Annotated[int, msgspec.Meta(gt=0)]

_IF_PRESENT: dict[str, Any] = {"_raise_exceptions_for_missing_entries": False}


class CheckpointOptions(msgspec.Struct, kw_only=True):
    """Holds the keys of `model.json` that every engine honours."""

    model: str
    served_model_name: list[str]
    revision: str | None = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    max_model_len: Positive | None = None

    def load_tokenizer(self, loader: Any, **kwargs: Any) -> Any:
        source, revision = self._tokenizer_source()
        try:
            return loader.from_pretrained(source, revision=revision, **kwargs)
        except (ImportError, KeyError, ValueError) as error:
            if self.tokenizer_file("tokenizer.json"):
                raise
            message = f"{source} has no tokenizer.json, and its other files cannot be converted"
            raise LoadError(f"{message}: {TOKENIZER_ADVICE}") from error

    def tokenizer_file(self, name: str) -> str | None:
        """Returns the path of one of the tokenizer's files, or None if it is missing."""
        source, revision = self._tokenizer_source()
        return cached_file(source, name, revision=revision, **_IF_PRESENT)

    def read_json(self, name: str) -> Any:
        """Returns one of the checkpoint's JSON files, or an empty dict if it is missing."""
        path = cached_file(self.model, name, revision=self.revision, **_IF_PRESENT)
        return json.loads(Path(path).read_bytes()) if path else {}

    def chat_templates(self, tokenizer: Any) -> dict[str, str]:
        """Returns the templates by name. A multimodal checkpoint's processor may hold them."""
        files = ("chat_template.json", "processor_config.json")
        of_processor = (self.read_json(name).get("chat_template") for name in files)
        found: Any = tokenizer.chat_template or next(filter(None, of_processor), {})
        return {"default": found} if isinstance(found, str) else dict(found)

    def read_generation_config(self) -> dict[str, Any]:
        # Older checkpoints keep their end token only in config.json.
        ends = {"eos_token_id": self.read_json("config.json").get("eos_token_id")}
        return {**ends, **self.read_json("generation_config.json")}

    def context_length(self, trained: int | None) -> int:
        length = self.max_model_len or trained
        if length is None:
            raise LoadError("config.json gives no context length: set max_model_len")
        return length

    def _tokenizer_source(self) -> tuple[str, str | None]:
        revision = self.tokenizer_revision or (None if self.tokenizer else self.revision)
        return self.tokenizer or self.model, revision


def make_card(
    files: CheckpointOptions, tokenizer: Any, generation_config: Mapping[str, Any], **fields: Any
) -> ModelCard:
    """Returns a card with these `fields`, and those that the tokenizer and the config decide."""
    tokenizer = as_fast(tokenizer, files.tokenizer_file)
    templates = files.chat_templates(tokenizer)
    special = tokenizer.special_tokens_map
    return ModelCard(
        end_tokens=_end_tokens(generation_config, tokenizer.eos_token_id),
        defaults=sampling_defaults(generation_config),
        tokenizer=TokenizerCard(
            zlib.compress(tokenizer.backend_tokenizer.to_str().encode(), level=1),
            {name: text for name, text in special.items() if isinstance(text, str)},
            templates.get("default"),
            templates.get("tool_use"),
            getattr(tokenizer, "response_template", None),  # transformers 4 has none.
        ),
        **fields,
    )


def classifier_fields(config: Any) -> dict[str, Any]:
    """Returns a classifier's fields for `make_card`, given its config as transformers loads it."""
    labels = tuple(str(config.id2label[index]) for index in range(config.num_labels))
    if config.problem_type == "regression":
        classifier = Classifier(labels, "identity")
    elif config.problem_type == "multi_label_classification" or len(labels) == 1:
        classifier = Classifier(labels, "sigmoid")
    else:
        classifier = Classifier(labels, "softmax")
    return {"classifier": classifier, "embedding_size": len(labels)}


def sampling_defaults(generation_config: Mapping[str, Any]) -> Sampling:
    given = {name: generation_config.get(name) for name in SAMPLING_RANGES}
    if generation_config.get("do_sample") is False:
        given["temperature"] = 0.0
    return msgspec.convert({k: v for k, v in given.items() if v is not None}, Sampling)


def _end_tokens(generation_config: Mapping[str, Any], tokenizer_end: int | None) -> list[int]:
    configured = generation_config.get("eos_token_id")
    ends = [tokenizer_end, *(configured if isinstance(configured, list) else [configured])]
    return [token for token in dict.fromkeys(ends) if token is not None]

"""Scores texts, and pairs of texts, with a sequence classifier."""

from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from llmserve.protocol.delta import Prefill
from llmserve.protocol.tasks import Score
from llmserve.worker.checkpoint import classifier_fields
from llmserve.worker.engines.transformers.options import Options
from llmserve.worker.engines.transformers.pooling import PoolingEngine, attention_mask, padded
from llmserve.worker.spec import LoadError


class ScoringEngine(PoolingEngine[Score]):
    def __init__(self, options: Options) -> None:
        self._model = options.load_model(AutoModelForSequenceClassification)
        config = self._model.config
        tokenizer = options.load_tokenizer(
            AutoTokenizer, trust_remote_code=options.trust_remote_code
        )
        self._has_segments = "token_type_ids" in tokenizer.model_input_names
        self._pad_token: int | None = config.get_text_config().pad_token_id
        limit = _positions(self._model)
        length = limit and min(limit, tokenizer.model_max_length)
        self.card = options.card_for(self._model, length, **classifier_fields(config))
        if limit and (asked := self.card.context_length) > limit:
            raise LoadError(f"max_model_len is {asked}, but the model has only {limit} positions")
        max_tasks = options.max_num_seqs if self._ignores_padding(tokenizer("a").input_ids) else 1
        super().__init__(max_tasks, options.max_num_batched_tokens)

    def _forward(self, tasks: list[Score]) -> list[Prefill]:
        return [
            Prefill(len(task.prompt), logits=logits.numpy().astype("<f4").tobytes())
            for task, logits in zip(tasks, self._logits(tasks), strict=True)
        ]

    @torch.inference_mode()
    def _logits(self, tasks: list[Score]) -> torch.Tensor:
        prompts = [task.prompt for task in tasks]
        inputs = {
            # A decoder looks for the padding token to find where a text ends.
            "input_ids": padded(prompts, self._pad_token or 0),
            "attention_mask": attention_mask(prompts),
        }
        if self._has_segments:
            inputs["token_type_ids"] = padded(task.segment_ids for task in tasks)
        logits: torch.Tensor = self._model(**inputs).logits
        return logits.float()

    def _ignores_padding(self, prompt: list[int]) -> bool:
        """Some models read the last position, or have no mask, so a batch would change a score."""
        if self._pad_token is None:
            return False
        short, long = (Score(tokens, bytes(len(tokens))) for tokens in (prompt, prompt * 8))
        tolerance = max(1e-4, 8 * torch.finfo(self._model.dtype).eps)
        alone, in_batch = self._logits([short])[0], self._logits([short, long])[0]
        return torch.allclose(alone, in_batch, rtol=tolerance, atol=tolerance)


def _positions(model: Any) -> int | None:
    """Returns how many tokens fit. RoBERTa's positions start after its padding index."""
    limit: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding: int | None = getattr(table, "padding_idx", None)
    return limit - padding - 1 if limit and padding is not None else limit

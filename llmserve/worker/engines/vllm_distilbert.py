"""Runs DistilBERT's classifier on vLLM's BERT, as vLLM has no implementation of it (seen in 0.32).

DistilBERT is BERT under other names, without segments, and with a ReLU in its pooler.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.pooler.seqwise import EmbeddingPoolerHead
from vllm.model_executor.models.bert import BertForSequenceClassification

_NAMES_IN_BERT = {
    "distilbert.embeddings.": "bert.embeddings.",
    "distilbert.transformer.": "bert.encoder.",
    ".q_lin.": ".self.query.",
    ".k_lin.": ".self.key.",
    ".v_lin.": ".self.value.",
    ".out_lin.": ".output.dense.",
    ".sa_layer_norm.": ".attention.output.LayerNorm.",
    ".ffn.lin1.": ".intermediate.dense.",
    ".ffn.lin2.": ".output.dense.",
    ".output_layer_norm.": ".output.LayerNorm.",
    "pre_classifier.": "bert.pooler.dense.",
}


class DistilBertForSequenceClassification(BertForSequenceClassification):  # type: ignore[misc]
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        config = vllm_config.model_config.hf_config
        config.intermediate_size, config.hidden_act = config.hidden_dim, config.activation
        config.layer_norm_eps, config.type_vocab_size = 1e-12, 2
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        dense = self.bert.pooler.dense
        self.bert.pooler.head = EmbeddingPoolerHead(
            head_dtype=vllm_config.model_config.head_dtype, projector=lambda x: dense(x).relu()
        )

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> Any:
        return super().load_weights(self._as_bert(weights))

    def _as_bert(
        self, weights: Iterable[tuple[str, torch.Tensor]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        for name, weight in weights:
            for old, new in _NAMES_IN_BERT.items():
                name = name.replace(old, new)
            yield name, weight
        shape = self.bert.config.type_vocab_size, self.bert.config.hidden_size
        yield "bert.embeddings.token_type_embeddings.weight", torch.zeros(shape)

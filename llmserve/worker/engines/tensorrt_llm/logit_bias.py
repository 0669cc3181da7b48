"""Applies `logit_bias` in TensorRT-LLM's ranks, which import this module to unpickle it."""

from typing import Any

import torch


class LogitBias:
    """Replaces `embedding_bias`, which fails a whole batch whose last request has no bias."""

    def __init__(self, bias: dict[int, float]) -> None:
        self._bias = bias
        self._on_device: tuple[torch.Tensor, torch.Tensor] | None = None

    def __call__(
        self, req_id: int, logits: torch.Tensor, token_ids: Any, stream_ptr: Any, client_id: Any
    ) -> None:
        if self._on_device is None:
            tokens = torch.tensor(list(self._bias), device=logits.device)
            self._on_device = tokens, logits.new_tensor(list(self._bias.values()))
        tokens, values = self._on_device
        logits[..., tokens] += values

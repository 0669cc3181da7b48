"""Reads one position's log probabilities from its logits."""

import torch

from llmserve.protocol.delta import Logprobs
from llmserve.protocol.tasks import Generate


def from_logits(logits: torch.Tensor, token: int, task: Generate) -> Logprobs:
    logprobs = logits.float().log_softmax(-1)
    others = task.logprob_token_ids or logprobs.topk(task.logprobs or 0).indices.tolist()
    return Logprobs(
        float(logprobs[token]), list(zip(others, logprobs[others].tolist(), strict=True))
    )

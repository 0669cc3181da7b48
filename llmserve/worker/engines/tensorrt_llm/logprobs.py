"""Reads one position's log probabilities, from the sampler's report or from the logits."""

from typing import Any

import torch

from llmserve.protocol.delta import Logprobs
from llmserve.protocol.tasks import Generate


def from_sampler(found: dict[int, Any], token: int, task: Generate) -> Logprobs:
    ranked = sorted(found.items(), key=lambda item: item[1].rank)[: task.logprobs]
    return Logprobs(found[token].logprob, [(other, entry.logprob) for other, entry in ranked])


def from_logits(logits: torch.Tensor, token: int, task: Generate) -> Logprobs:
    logprobs = logits.float().log_softmax(-1)
    others = task.logprob_token_ids or logprobs.topk(task.logprobs or 0).indices.tolist()
    return Logprobs(
        float(logprobs[token]), list(zip(others, logprobs[others].tolist(), strict=True))
    )

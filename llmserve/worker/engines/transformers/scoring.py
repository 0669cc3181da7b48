"""Computes log probabilities from logits, for new tokens and for a prompt's own."""

from typing import Any

import torch

from llmserve.protocol.delta import Logprobs, Prefill

# A whole prompt's logits would take gigabytes.
_TOKENS_AT_ONCE = 256


def score(logits: torch.Tensor, token: int, top: int, ids: list[int] | None = None) -> Logprobs:
    """Returns the token's logprob, with those of `ids` or else of the `top` likeliest tokens."""
    logprobs = logits.float().log_softmax(-1)
    ids = ids or logprobs.topk(top).indices.tolist()
    return Logprobs(float(logprobs[token]), list(zip(ids, logprobs[ids].tolist(), strict=True)))


@torch.inference_mode()
def score_prompt(model: Any, prompt: list[int], alternatives: int) -> Prefill:
    scores: list[Logprobs] = []
    cache = None
    for start in range(0, len(prompt) - 1, _TOKENS_AT_ONCE):
        window = prompt[start : start + _TOKENS_AT_ONCE + 1]
        output = model(input_ids=torch.tensor([window[:-1]]), past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        positions = zip(output.logits[0], window[1:], strict=True)
        scores += [score(logits, token, alternatives) for logits, token in positions]
    return Prefill(len(prompt), scores)

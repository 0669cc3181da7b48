"""Converts the values that vLLM and TensorRT-LLM take or give in the same form."""

import hashlib
from typing import Any

from llmserve.protocol.delta import Logprobs


def salt_digest(cache_salt: str) -> str:
    """An external KV cache may put the salt in a key or a path, so it gets only a digest."""
    return hashlib.sha256(cache_salt.encode()).hexdigest()


def from_ranked(found: dict[int, Any], token: int, top: int | None) -> Logprobs:
    """Reads one position's entries, each of which has a `logprob` and a `rank`."""
    ranked = sorted(found.items(), key=lambda item: item[1].rank)[:top]
    others = [(other, entry.logprob) for other, entry in ranked]
    return Logprobs(found[token].logprob, others, found[token].rank)

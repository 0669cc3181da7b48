"""Translates a task into the LLM API's `SamplingParams`."""

import random
from typing import Any

from tensorrt_llm.sampling_params import GuidedDecodingParams, SamplingParams

from llmserve.protocol.tasks import Generate, Sampling
from llmserve.worker.engines.tensorrt_llm.logit_bias import LogitBias

# The sampler reports only the likeliest tokens, and not the one that it drew. With this many, the
# drawn one is seldom missing.
_TOP_LOGPROBS = 20


def sampling_params(task: Generate, end_token: int) -> SamplingParams:
    """Leaves other stop tokens to the caller, as the sampler waits on the GPU to match each one."""
    sampling = task.sampling
    penalties = _penalties(sampling, len(task.prompt))
    # Each of these changes the logits in place, before TensorRT-LLM reports anything about them.
    is_raw = not (task.grammar or sampling.logit_bias or penalties)
    needs_logits = bool(task.logprob_token_ids) or (task.logprobs or 0) > _TOP_LOGPROBS
    return SamplingParams(
        max_tokens=task.max_tokens,
        end_id=end_token,
        ignore_eos=sampling.ignore_eos,
        detokenize=False,
        guided_decoding=GuidedDecodingParams(grammar=task.grammar) if task.grammar else None,
        logits_processor=LogitBias(sampling.logit_bias) if sampling.logit_bias else None,
        logprobs=_TOP_LOGPROBS
        if is_raw and task.logprobs is not None and not needs_logits
        else None,
        # This reserves pinned memory for `max_tokens` rows of logits, so it suits only one token.
        return_generation_logits=is_raw and needs_logits and task.max_tokens == 1,
        **_strategy(sampling),
        **penalties,
    )


def _strategy(sampling: Sampling) -> dict[str, Any]:
    if sampling.greedy:
        return {"top_k": 1}
    return {
        "temperature": sampling.temperature,  # Without one, decoding is greedy even at 1.
        "top_p": sampling.top_p,
        "top_k": max(sampling.top_k, 0),
        "min_p": sampling.min_p or None,
        # The C++ sampler takes no seed for seed 0, so that every reply would be the same.
        "seed": random.getrandbits(63) if sampling.seed is None else sampling.seed,
    }


def _penalties(sampling: Sampling, prompt_tokens: int) -> dict[str, Any]:
    penalties: dict[str, Any] = {}
    if sampling.repetition_penalty != 1:
        penalties["repetition_penalty"] = sampling.repetition_penalty
    if sampling.presence_penalty or sampling.frequency_penalty:
        penalties["presence_penalty"] = sampling.presence_penalty
        penalties["frequency_penalty"] = sampling.frequency_penalty
        penalties["prompt_ignore_length"] = prompt_tokens  # These two count only the reply.
    return penalties

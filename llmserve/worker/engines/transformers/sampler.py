"""Chooses tokens from logits in vLLM's order of operations, and computes their logprobs."""

from collections import Counter
from typing import Any

import torch

from llmserve.constraints.grammar import matcher_for
from llmserve.protocol.delta import GRAMMAR_FAILED, Delta, FailureKind, Logprobs, Prefill, failed
from llmserve.protocol.tasks import Generate, Sampling
from llmserve.tokenization.vocabulary import Vocabulary

_NO_TOKEN = "No token can continue this reply."
_NEVER = float("-inf")
# A whole prompt's logits would take gigabytes.
_TOKENS_AT_ONCE = 256


class Sampler:
    """Holds all of a sequence's randomness, so other sequences in a batch cannot affect it."""

    def __init__(self, task: Generate, vocabulary: Vocabulary) -> None:
        self._task = task
        self._end_tokens = [*vocabulary.end_tokens, *task.stop_token_ids]
        self._stop_tokens = task.stop_tokens(vocabulary.end_tokens)
        self._generated: Counter[int] = Counter()
        self._tokens: list[int] = []
        self._matcher = matcher_for(task.grammar, vocabulary) if task.grammar else None
        self._random = torch.Generator()
        if task.sampling.seed is None:
            self._random.seed()
        else:
            self._random.manual_seed(task.sampling.seed)

    def next(self, logits: torch.Tensor) -> Delta:
        sampling = self._task.sampling
        scores = self._penalise(logits.clone())
        self._filter(scores)
        if matcher := self._matcher:
            allowed = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)
            scores[allowed[: len(scores)] == 0] = _NEVER
        if not scores.max().isfinite():
            # If the model's own scores are sound, the request's grammar or limits left no token.
            kind: FailureKind = "invalid" if logits.max().isfinite() else "failed"
            return failed(kind, GRAMMAR_FAILED if matcher and kind == "invalid" else _NO_TOKEN)
        token = int(scores.argmax()) if sampling.greedy else _draw(scores, sampling, self._random)
        if matcher and (matcher.is_error() or not matcher.consume_token(token)):
            return failed("invalid", GRAMMAR_FAILED)

        self._tokens.append(token)
        self._generated[token] += 1
        delta = Delta([token])
        top, ids = self._task.logprobs, self._task.logprob_token_ids
        if ids or top is not None:
            delta.logprobs = [score(logits, token, top or 0, ids)]
        if token in self._stop_tokens:
            delta.finish = "stop"
        elif len(self._tokens) == self._task.max_tokens:
            delta.finish = "length"
        return delta

    def _filter(self, scores: torch.Tensor) -> None:
        task = self._task
        if allowed := list(task.allowed_token_ids):
            kept = scores[allowed]
            scores.fill_(_NEVER)[allowed] = kept
        for *start, last in task.bad_words:
            if not start or self._tokens[-len(start) :] == start:
                scores[last] = _NEVER
        if len(self._tokens) < task.sampling.min_tokens:
            scores[self._end_tokens] = _NEVER

    def _penalise(self, scores: torch.Tensor) -> torch.Tensor:
        sampling = self._task.sampling
        if bias := sampling.logit_bias:
            scores[list(bias)] += torch.tensor(list(bias.values()))
        if (penalty := sampling.repetition_penalty) != 1:
            seen = torch.tensor([*self._task.prompt, *self._generated])
            before = scores[seen]
            scores[seen] = torch.where(before > 0, before / penalty, before * penalty)
        if self._generated and (sampling.frequency_penalty or sampling.presence_penalty):
            counts = torch.tensor(list(self._generated.values()))
            penalties = counts * sampling.frequency_penalty + sampling.presence_penalty
            scores[list(self._generated)] -= penalties
        return scores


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
        for logits, token in positions:
            scores.append(score(logits, token, alternatives))
            scores[-1].rank = int((logits >= logits[token]).sum())
    return Prefill(len(prompt), scores)


def _draw(scores: torch.Tensor, sampling: Sampling, random: torch.Generator) -> int:
    weights = (scores / sampling.temperature).softmax(-1)
    if sampling.min_p:
        weights[weights < sampling.min_p * weights.max()] = 0
    if 0 < sampling.top_k < len(weights):
        weights[weights < weights.topk(sampling.top_k).values[-1]] = 0
    if sampling.top_p < 1:
        ordered, tokens = weights.sort(descending=True)
        beyond = ordered.cumsum(0) - ordered >= sampling.top_p * ordered.sum()
        beyond[0] = False
        weights[tokens[beyond]] = 0
    return int(torch.multinomial(weights, 1, generator=random))

"""Holds the two values of `sampler_type`, each of which ignores fields that the other honours."""

import torch

from tensorrt_llm.executor import Logprob


class TorchSampler:
    """Trap: this default ignores seeds, penalties and `min_p`."""

    def __init__(self, args):
        self._generator = torch.Generator().manual_seed(42)
        speculation = args.speculative_config
        is_one_model = speculation and speculation.decoding_type in ("MTP", "Eagle")
        self._is_greedy = is_one_model and not speculation.allow_advanced_sampling  # Trap.

    def sample(self, request, logits):
        params, output = request.params, request.output
        token = _draw(logits, params, self._generator, self._is_greedy)
        output.token_ids.append(token)
        if params.logprobs:  # Trap: 0 asks for none, and the drawn token need not be among them.
            values, tokens = logits.log_softmax(-1).topk(params.logprobs)
            ranked = enumerate(zip(tokens.tolist(), values.tolist(), strict=True), 1)
            output.logprobs.append({each: Logprob(value, rank) for rank, (each, value) in ranked})
        if token == params.end_id and not params.ignore_eos:
            output.finish_reason = "stop"


class TRTLLMSampler:
    def __init__(self, args):
        pass

    def sample(self, request, logits):
        params, output = request.params, request.output
        if not request.generator:  # Trap: all requests without a seed get the same one.
            request.generator = torch.Generator().manual_seed(params.seed or 0)
        _penalise(logits, request.tokens, params)
        if params.min_p and not params.is_greedy:
            weights = (logits / params.temperature).softmax(-1)
            logits[weights < params.min_p * weights.max()] = -torch.inf
        token = _draw(logits, params, request.generator)
        if token == params.end_id and not params.ignore_eos:  # Trap: it is not in the output.
            output.finish_reason = "stop"
            return
        output.token_ids.append(token)
        if params.logprobs:  # Trap: there are no alternatives.
            output.logprobs.append({token: Logprob(float(logits.log_softmax(-1)[token]), 1)})


SAMPLERS = {"auto": TorchSampler, "TorchSampler": TorchSampler, "TRTLLMSampler": TRTLLMSampler}


def _penalise(logits, tokens, params):
    seen, penalty = logits[tokens], params.repetition_penalty or 1
    logits[tokens] = torch.where(seen > 0, seen / penalty, seen * penalty)
    counted = tokens[params.prompt_ignore_length or 0 :]  # Trap: the prompt counts by default.
    counts = torch.bincount(torch.tensor(counted, dtype=torch.long), minlength=len(logits))
    logits -= counts * (params.frequency_penalty or 0) + (counts > 0) * (
        params.presence_penalty or 0
    )


def _draw(logits, params, generator, is_greedy=False):
    if is_greedy or params.is_greedy:
        return int(logits.argmax())
    scores, tokens = (logits / (params.temperature or 1)).topk(params.top_k or len(logits))
    weights = scores.softmax(-1)
    weights[weights.cumsum(0) - weights > (params.top_p or 1)] = 0
    return int(tokens[torch.multinomial(weights, 1, generator=generator)])

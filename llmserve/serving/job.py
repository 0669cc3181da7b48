"""From what a client asked for to what an engine is sent. Every refusal happens here or earlier."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from llmserve.generation.card import unsupported_field
from llmserve.generation.constraint import Constraint, JsonFormat
from llmserve.generation.conversation import Message
from llmserve.generation.errors import ContextExceeded, InvalidRequest, Unsupported
from llmserve.generation.request import Request, Sampling
from llmserve.serving.model import ServedModel

_MOST_SEQUENCES = 1024
_SEEDS = 2**63


@dataclass(frozen=True)
class Options:
    sampling: dict[str, Any] = field(default_factory=dict)
    """The fields of `Sampling` that the client set. The model's defaults fill in the rest."""
    n: int = 1
    max_tokens: int | None = None
    max_tokens_param: str = "max_tokens"
    default_max_tokens: int | None = None
    """Applies as far as the context allows. None is all that remains of it."""
    stops: Sequence[str] = ()
    logprobs: int | None = None
    format: JsonFormat | None = None


@dataclass(frozen=True)
class Job:
    model: ServedModel
    requests: list[Request]
    """One per choice."""
    prompt_tokens: int
    stops: Sequence[str]
    constraint: Constraint | None


def prepare_chat(model: ServedModel, messages: Sequence[Message], options: Options) -> Job:
    if model.template is None:
        raise InvalidRequest(
            f"The model {model.name!r} has no chat template. Use /v1/completions.", param="model"
        )
    return _prepare(model, [model.template.encode(messages)], "messages", options)


def prepare_completion(
    model: ServedModel, prompts: Sequence[str | list[int]], options: Options
) -> Job:
    if len(prompts) * options.n > _MOST_SEQUENCES:
        message = (
            f"{len(prompts)} prompts times n={options.n} is above the limit of {_MOST_SEQUENCES}."
        )
        raise InvalidRequest(message, param="prompt")
    return _prepare(model, [_encode(model, prompt) for prompt in prompts], "prompt", options)


def _encode(model: ServedModel, prompt: str | list[int]) -> list[int]:
    tokens = model.vocabulary.encode_raw(prompt) if isinstance(prompt, str) else prompt
    if tokens:
        return tokens
    if model.vocabulary.bos is None:
        raise InvalidRequest("The prompt is empty.", param="prompt")
    return [model.vocabulary.bos]


def _prepare(model: ServedModel, prompts: list[list[int]], param: str, options: Options) -> Job:
    sampling = msgspec.structs.replace(model.card.defaults, **options.sampling)
    _check_token_ids(model, list(sampling.logit_bias or ()), "logit_bias")
    constraint = _constrain(model, options.format, sampling)
    requests = []
    for prompt in prompts:
        _check_token_ids(model, prompt, param)
        max_tokens = _token_limit(model, len(prompt), param, options)
        if sampling.min_tokens > max_tokens:
            message = (
                f"'min_tokens' is {sampling.min_tokens}, but the limit is {max_tokens} tokens."
            )
            raise InvalidRequest(message, param="min_tokens")
        grammar = constraint.grammar if constraint else None
        requests += [
            Request(prompt, max_tokens, reseeded(sampling, choice), grammar, options.logprobs)
            for choice in range(options.n)
        ]
    if name := unsupported_field(requests[0], model.card):
        raise Unsupported(name, f"the {model.card.engine} engine cannot honour it")
    return Job(model, requests, sum(map(len, prompts)), options.stops, constraint)


def reseeded(sampling: Sampling, offset: int) -> Sampling:
    if sampling.seed is None:
        return sampling
    return msgspec.structs.replace(sampling, seed=(sampling.seed + offset) % _SEEDS)


def _constrain(
    model: ServedModel, wanted: JsonFormat | None, sampling: Sampling
) -> Constraint | None:
    if wanted is None:
        return None
    if "grammar" not in model.card.features:
        raise Unsupported(wanted.param, f"the {model.card.engine} engine cannot enforce it")
    for name in ("min_tokens", "ignore_eos"):
        if getattr(sampling, name):
            raise Unsupported(
                name, f"with '{wanted.param}', the grammar decides where a reply ends"
            )
    return model.compile(wanted)


def _check_token_ids(model: ServedModel, tokens: list[int], param: str) -> None:
    size = model.vocabulary.size
    if tokens and not 0 <= min(tokens) <= max(tokens) < size:
        outside = next(token for token in tokens if not 0 <= token < size)
        message = (
            f"'{param}' has the token id {outside}, but this model's run from 0 to {size - 1}."
        )
        raise InvalidRequest(message, param=param)


def _token_limit(model: ServedModel, prompt_tokens: int, param: str, options: Options) -> int:
    context = model.card.context_length
    room = context - prompt_tokens
    limit = f"This model's maximum context length is {context} tokens."
    if room < 1:
        raise ContextExceeded(
            f"{limit} However, your {param} came to {prompt_tokens} tokens, which leaves no room"
            " for a reply.",
            param=param,
        )
    if options.max_tokens is None:
        return min(room, options.default_max_tokens or room)
    if options.max_tokens > room:
        raise ContextExceeded(
            f"{limit} However, you requested {prompt_tokens + options.max_tokens} tokens"
            f" ({prompt_tokens} in the {param}, {options.max_tokens} in the completion).",
            param=options.max_tokens_param,
        )
    return options.max_tokens

"""From prompts and options to what an engine is sent. Every refusal happens here or earlier."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from llmserve.generation.card import unsupported_field
from llmserve.generation.constraint import Constraint, Format
from llmserve.generation.decoder import Decoding
from llmserve.generation.errors import ContextExceeded, InvalidRequest, Unsupported
from llmserve.generation.guide import guided
from llmserve.generation.request import Guide, Request, conflict_in
from llmserve.generation.shape import Shape, grammar_for
from llmserve.generation.template import Prompt
from llmserve.generation.tools import Tool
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
    alternatives_param: str = "logprobs"
    echo: bool = False
    format: Format | None = None


@dataclass(frozen=True)
class Job:
    model: ServedModel
    requests: list[Request]
    """One per choice: `n` for the first prompt, then `n` for the next."""
    n: int
    decoding: Decoding


def prepare_completion(
    model: ServedModel, prompts: Sequence[str | list[int]], options: Options
) -> Job:
    require_generation(model)
    if len(prompts) * options.n > _MOST_SEQUENCES:
        asked = f"{len(prompts)} prompts times n={options.n}"
        raise InvalidRequest(f"{asked} is above the limit of {_MOST_SEQUENCES}.", param="prompt")
    shape = Shape(answer=constraint_for(model, options.format) if options.format else None)
    job = prepare(
        model, (encode_prompt(model, prompt) for prompt in prompts), "prompt", options, shape
    )
    if not options.echo:
        return job
    texts = [each if isinstance(each, str) else model.vocabulary.decode(each) for each in prompts]
    echoes = [text for text in texts for _ in range(options.n)]
    return replace(job, decoding=replace(job.decoding, echoes=echoes))


def prepare(
    model: ServedModel,
    prompts: Iterable[Prompt],
    param: str,
    options: Options,
    shape: Shape,
) -> Job:
    sampling = msgspec.structs.replace(model.card.defaults, **options.sampling)
    check_token_ids(model, list(sampling.logit_bias or ()), "logit_bias")
    shape, grammar, guide = _enforcement(model, shape)
    if shape.is_constrained and options.echo:
        raise Unsupported("echo", "the prompt would break the reply's constraint")
    special_tokens = _has_special_markers(model, shape)
    requests = []
    for prompt in prompts:
        check_token_ids(model, prompt.tokens, param)
        request = Request(
            prompt.tokens,
            max(1, token_limit(model, len(prompt.tokens), param, options)),
            sampling,
            grammar,
            options.logprobs,
            score_prompt=options.echo and options.logprobs is not None,
            images=prompt.images,
            fit_context=bool(prompt.images) and options.max_tokens is None,
            adapter=model.adapter,
            text=prompt.text,
            guide=guide,
            special_tokens=special_tokens,
        )
        if name := unsupported_field(request, model.card):
            name = options.alternatives_param if name == "top_logprobs" else name
            raise Unsupported(
                name, f"the {model.card.engine} engine cannot honour it for this model"
            )
        if conflict := conflict_in(request):
            raise Unsupported(*conflict)
        requests += [reseeded(request, choice) for choice in range(options.n)]
    decoding = Decoding(
        model.vocabulary,
        shape,
        options.stops,
        prompt_only=options.max_tokens == 0,
        most_tool_bytes=model.prompting.max_tool_call_parse_bytes,
    )
    return Job(model, requests, options.n, decoding)


def reseeded(request: Request, offset: int) -> Request:
    if (seed := request.sampling.seed) is None:
        return request
    sampling = msgspec.structs.replace(request.sampling, seed=(seed + offset) % _SEEDS)
    return msgspec.structs.replace(request, sampling=sampling)


def require_generation(model: ServedModel) -> None:
    if model.card.embedding_size:
        message = f"The model {model.name!r} only embeds text. Use /v1/embeddings."
        raise InvalidRequest(message, param="model")


def constraint_for(model: ServedModel, wanted: Format | Tool) -> Constraint:
    if isinstance(wanted, Tool) and "tools" not in model.card.features:
        raise _unenforceable(model, "tools")
    if isinstance(wanted, Format) and model.card.features.isdisjoint({"grammar", "guide"}):
        raise _unenforceable(model, wanted.param)
    return model.compile(wanted)


def check_token_ids(model: ServedModel, tokens: list[int], param: str) -> None:
    size = model.vocabulary.size
    if tokens and not 0 <= min(tokens) <= max(tokens) < size:
        outside = next(token for token in tokens if not 0 <= token < size)
        message = (
            f"'{param}' has the token id {outside}, but this model's run from 0 to {size - 1}."
        )
        raise InvalidRequest(message, param=param)


def _enforcement(model: ServedModel, shape: Shape) -> tuple[Shape, str | None, Guide | None]:
    """A grammar where the backend reads ours. Else a guide, which can change the shape."""
    if "grammar" not in model.card.features:
        if shape.call_required and "guide" not in model.card.features:
            raise _unenforceable(model, "tool_choice")
        shape, guide = guided(shape)
        return shape, None, guide
    grammar = grammar_for(shape, model.vocabulary)
    # Each part has been checked alone, but the limits on a grammar's size apply to the whole.
    if grammar and shape.tools and (fault := model.fault_in(grammar)):
        raise InvalidRequest(f"These 'tools' cannot be enforced together: {fault}", param="tools")
    return shape, grammar, None


def _unenforceable(model: ServedModel, param: str) -> Unsupported:
    return Unsupported(param, f"the {model.card.engine} engine cannot enforce it")


def _has_special_markers(model: ServedModel, shape: Shape) -> bool:
    """Only a backend that answers in text has to be told, and may be unable to show them."""
    if not (model.card.text_input and model.vocabulary.special_among(shape.markers)):
        return False
    if "special_tokens" not in model.card.features:
        calls = shape.tools and model.vocabulary.special_among(shape.tool_format.markers)
        param, marks = ("tools", "a call") if calls else ("reasoning_effort", "reasoning")
        raise Unsupported(param, f"this backend leaves out the special tokens that mark {marks}")
    return True


def encode_prompt(model: ServedModel, prompt: str | list[int]) -> Prompt:
    vocabulary, text_input = model.vocabulary, model.card.text_input
    if not text_input:
        text, tokens = None, vocabulary.encode_raw(prompt) if isinstance(prompt, str) else prompt
    elif isinstance(prompt, str):
        text, tokens = vocabulary.as_text(prompt, text_input, raw=True)
    else:
        check_token_ids(model, prompt, "prompt")
        text, tokens = vocabulary.as_text(vocabulary.decode(prompt), text_input)
        if tokens != prompt:
            raise Unsupported("prompt", "this backend takes text, and no text gives these ids")
    if tokens:
        return Prompt(tokens, text=text)
    if vocabulary.bos is None:
        raise InvalidRequest("The prompt is empty.", param="prompt")
    return encode_prompt(model, [vocabulary.bos])


def token_limit(model: ServedModel, prompt_tokens: int, param: str, options: Options) -> int:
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
        return min(room, model.prompting.default_max_tokens or options.default_max_tokens or room)
    if options.max_tokens > room:
        raise ContextExceeded(
            f"{limit} However, you requested {prompt_tokens + options.max_tokens} tokens"
            f" ({prompt_tokens} in the {param}, {options.max_tokens} in the completion).",
            param=options.max_tokens_param,
        )
    return options.max_tokens

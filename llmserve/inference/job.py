"""Turns prompts and options into an engine's tasks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from llmserve.chat.formats.description import OutputSpec
from llmserve.chat.formats.states import state_table
from llmserve.chat.guide import build_guide
from llmserve.chat.template import Prompt
from llmserve.constraints.constraint import Constraint, OutputFormat
from llmserve.decoding.decoder import DecoderConfig
from llmserve.inference.prompts import check_token_ids, encode_prompt
from llmserve.inference.token_filters import TokenFilters
from llmserve.protocol.card import check_task, grammar_conflict
from llmserve.protocol.errors import ContextExceeded, InvalidRequest, Unsupported, too_long
from llmserve.protocol.tasks import Generate, Guide
from llmserve.routing.text_model import TextModel

_MAX_SEQUENCES = 1024
_SEEDS = 2**63


@dataclass(frozen=True)
class GenerationOptions:
    sampling: dict[str, Any] = field(default_factory=dict)
    """The client set these fields of `Sampling`. The model's defaults fill in the rest."""
    n: int = 1
    max_tokens: int | None = None
    max_tokens_param: str = "max_tokens"
    max_tokens_is_ceiling: bool = False
    """If this is set, a `max_tokens` beyond the context is lowered to fit, and is not refused."""
    default_max_tokens: int | None = None
    """This applies as far as the context allows. None means all the rest of the context."""
    stops: Sequence[str] = ()
    logprobs: int | None = None
    top_logprobs_param: str = "logprobs"
    echo: bool = False
    format: OutputFormat | None = None
    priority: int = 0
    cache_salt: str | None = None
    filters: TokenFilters = field(default_factory=TokenFilters)
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    add_special_tokens: bool | None = None
    """By default a raw prompt gets them, and a chat has those that its template writes."""
    skip_special_tokens: bool = True
    include_stop: bool = False
    return_token_ids: bool = False
    reports_tokens: bool = False
    """If this is set, the events include `PromptTokens` and `OutputTokens`."""

    def tokens_to_keep(self, model: TextModel) -> int | None:
        """Returns `truncate_prompt_tokens`, where -1 means as many as leave room for the reply."""
        if self.truncate_prompt_tokens != -1:
            return self.truncate_prompt_tokens
        default = model.prompt_options.default_max_tokens or self.default_max_tokens
        reply = default if self.max_tokens is None else self.max_tokens
        return max(1, model.card.context_length - (reply or 1))


@dataclass(frozen=True)
class Job:
    model: TextModel
    tasks: list[Generate]
    """There is one task for each choice: `n` for the first prompt, then `n` for the next."""
    n: int
    decoding: DecoderConfig

    @property
    def bytes_per_task(self) -> int:
        """Estimates the size of the largest task, as it is sent to an engine."""
        first = self.tasks[0]
        shared = len(first.grammar or "") + sum(len(image.data) for image in first.images)
        return shared + 4 * max(len(task.prompt) for task in self.tasks)


def prepare_completion(
    model: TextModel, prompts: Sequence[str | list[int]], options: GenerationOptions
) -> Job:
    require_generation(model)
    if len(prompts) * options.n > _MAX_SEQUENCES:
        asked = f"{len(prompts)} prompts times n={options.n}"
        raise InvalidRequest(f"{asked} is above the limit of {_MAX_SEQUENCES}.", param="prompt")
    output = OutputSpec(answer=constraint_for(model, options.format) if options.format else None)
    keep, special = options.tokens_to_keep(model), options.add_special_tokens is not False
    encoded = (encode_prompt(model, p, add_special_tokens=special, keep_last=keep) for p in prompts)
    job = prepare(model, encoded, "prompt", options, output)
    if not options.echo:
        return job
    texts = []
    for prompt, task in zip(prompts, job.tasks[:: options.n], strict=True):
        if isinstance(prompt, list):
            texts.append(model.vocabulary.decode(task.prompt if keep else prompt))
        elif len(task.prompt) == keep:  # It may have been truncated.
            has_added_bos = special and task.prompt[0] == model.vocabulary.bos
            texts.append(model.vocabulary.decode(task.prompt[has_added_bos:]))
        else:
            texts.append(prompt)
    echoes = [text for text in texts for _ in range(options.n)]
    return replace(job, decoding=replace(job.decoding, echoes=echoes))


def prepare(
    model: TextModel,
    prompts: Iterable[Prompt],
    param: str,
    options: GenerationOptions,
    output: OutputSpec,
) -> Job:
    sampling = msgspec.structs.replace(model.card.defaults, **options.sampling)
    check_token_ids(model, list(sampling.logit_bias or ()), "logit_bias")
    output, grammar, guide = _enforcement(model, output)
    if output.is_constrained and options.echo:
        raise Unsupported("echo", "the prompt would break the reply's constraint")
    special_tokens = _has_special_markers(model, output)
    filters = options.filters.task_fields(model, sampling)
    # An engine gives the prompt and the reply the same number of alternatives.
    alternatives = [n for n in (options.logprobs, options.prompt_logprobs) if n is not None]
    is_echo_scored = options.echo and options.logprobs is not None
    tasks = []
    for prompt in prompts:
        if model.vocabulary.has_tokens_beyond_model:
            check_token_ids(model, prompt.tokens, param)
        _check_token_level_options(model, prompt, options)
        task = Generate(
            prompt.tokens,
            max(1, token_limit(model, len(prompt.tokens), param, options)),
            sampling,
            grammar,
            max(alternatives, default=None),
            prompt_logprobs=is_echo_scored or options.prompt_logprobs is not None,
            images=prompt.images,
            fit_context=bool(prompt.images)
            and (options.max_tokens is None or options.max_tokens_is_ceiling),
            priority=options.priority,
            cache_salt=options.cache_salt,
            adapter=model.adapter,
            text=prompt.text,
            guide=guide,
            special_tokens=special_tokens,
            **filters,
        )
        check_task(task, model.card, options.top_logprobs_param)
        tasks += [reseeded(task, choice) for choice in range(options.n)]
    decoding = DecoderConfig(
        model.vocabulary,
        output,
        options.stops,
        prompt_only=options.max_tokens == 0,
        max_tool_bytes=model.prompt_options.max_tool_call_parse_bytes,
        top_logprobs=options.logprobs,
        skip_special_tokens=options.skip_special_tokens,
        include_stop=options.include_stop,
        reports_tokens=options.reports_tokens,
        scores_end_token=options.return_token_ids,
    )
    return Job(model, tasks, options.n, decoding)


def _check_token_level_options(
    model: TextModel, prompt: Prompt, options: GenerationOptions
) -> None:
    if options.prompt_logprobs is not None and "prompt_logprobs" not in model.card.features:
        reason = f"the {model.card.engine} engine cannot honour it for this model"
        raise Unsupported("prompt_logprobs", reason)
    if model.card.text_input and (options.return_token_ids or not options.skip_special_tokens):
        param = "return_token_ids" if options.return_token_ids else "skip_special_tokens"
        raise Unsupported(param, "this backend answers in text, not in tokens")
    if prompt.images:
        for param, is_set in (
            ("return_token_ids", options.return_token_ids),
            ("prompt_logprobs", options.prompt_logprobs is not None),
            ("truncate_prompt_tokens", options.truncate_prompt_tokens),
        ):
            if is_set:
                raise Unsupported(param, "only the engine knows which tokens an image takes")


def without_calls(job: Job) -> Job:
    """Adds a grammar that allows any reply but a tool call, if the tasks can take a grammar."""
    if "grammar" not in job.model.card.features or grammar_conflict(job.tasks[0]):
        return job
    grammar = job.model.grammar(job.decoding.output)
    return replace(job, tasks=[msgspec.structs.replace(t, grammar=grammar) for t in job.tasks])


def reseeded(task: Generate, offset: int) -> Generate:
    if (seed := task.sampling.seed) is None:
        return task
    sampling = msgspec.structs.replace(task.sampling, seed=(seed + offset) % _SEEDS)
    return msgspec.structs.replace(task, sampling=sampling)


def require_generation(model: TextModel) -> None:
    if classifier := model.card.classifier:
        verb, path = (
            ("reranks", "/v1/rerank") if classifier.reranks else ("classifies", "/classify")
        )
        message = f"The model {model.name!r} only {verb} text, at {path}."
        raise InvalidRequest(message, param="model")
    if model.card.embedding_size:
        message = f"The model {model.name!r} only embeds text. Use /v1/embeddings."
        raise InvalidRequest(message, param="model")


def constraint_for(model: TextModel, output_format: OutputFormat) -> Constraint:
    if output_format.kind == "arguments":
        if "tools" not in model.card.features:
            raise _unenforceable(model, "tools")
    elif model.card.features.isdisjoint({"grammar", "guide"}):
        raise _unenforceable(model, output_format.param)
    return model.compile(output_format)


def _enforcement(
    model: TextModel, output: OutputSpec
) -> tuple[OutputSpec, str | None, Guide | None]:
    """Returns a grammar if the backend reads ours, or else a guide and the output under it."""
    if "grammar" not in model.card.features:
        if output.call_required and "guide" not in model.card.features:
            raise _unenforceable(model, "tool_choice")
        output, guide = build_guide(output)
        return output, None, guide
    return output, model.grammar(output) if output.is_constrained else None, None


def _unenforceable(model: TextModel, param: str) -> Unsupported:
    return Unsupported(param, f"the {model.card.engine} engine cannot enforce it")


def _has_special_markers(model: TextModel, output: OutputSpec) -> bool:
    """Returns whether a backend that answers in text must keep special tokens in the reply."""
    if not model.card.text_input:
        return False

    def special(*, has_tools: bool) -> set[int]:
        table = state_table(
            output.format, has_tools=has_tools, has_answer=bool(output.answer), forbids_calls=False
        )
        return model.vocabulary.special_token_ids(table.markers)

    is_plain = not (output.tools or output.may_reason or output.format.content_open)
    if is_plain or not (needed := special(has_tools=bool(output.tools))):
        return False
    if "special_tokens" not in model.card.features:
        for_calls = needed != special(has_tools=False)
        param, marks = ("tools", "a call") if for_calls else ("reasoning_effort", "reasoning")
        raise Unsupported(param, f"this backend leaves out the special tokens that mark {marks}")
    return True


def token_limit(
    model: TextModel, prompt_tokens: int, param: str, options: GenerationOptions
) -> int:
    context = model.card.context_length
    room = context - prompt_tokens
    if room < 1:
        detail = f"your {param} came to {prompt_tokens} tokens, which leaves no room for a reply"
        raise ContextExceeded(too_long(context, detail), param=param)
    if options.max_tokens is None:
        return min(
            room, model.prompt_options.default_max_tokens or options.default_max_tokens or room
        )
    if options.max_tokens > room and not options.max_tokens_is_ceiling:
        detail = (
            f"you requested {prompt_tokens + options.max_tokens} tokens"
            f" ({prompt_tokens} in the {param}, {options.max_tokens} in the completion)"
        )
        raise ContextExceeded(too_long(context, detail), param=options.max_tokens_param)
    return min(room, options.max_tokens)

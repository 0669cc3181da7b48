"""Turns a conversation, its tools and its response format into a job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from llmserve.chat.conversation import Message, with_instructions
from llmserve.chat.formats.description import OutputSpec
from llmserve.chat.template import ChatTemplate, Prompt
from llmserve.chat.tools import Tool, ToolUse
from llmserve.constraints.constraint import ANY_OBJECT, OutputFormat
from llmserve.inference.job import (
    GenerationOptions,
    Job,
    constraint_for,
    prepare,
    require_generation,
    without_calls,
)
from llmserve.inference.prompts import with_tokens
from llmserve.inference.thinking_budget import with_thinking_budget
from llmserve.protocol.errors import InvalidRequest, Unsupported
from llmserve.protocol.tasks import MAX_IMAGES
from llmserve.routing.text_model import TextModel


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    param: str = "messages"
    tools: Sequence[Tool] = ()
    use: ToolUse = field(default_factory=lambda: ToolUse(()))
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    effort: str | None = None
    effort_param: str = "reasoning_effort"
    thinking_budget: int | None = None
    """Reasoning is ended after this many tokens. It is inert for a model that does not reason."""
    thinking_budget_param: str = "thinking_token_budget"
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    """The model continues the last message, which is the assistant's, and starts no new turn."""
    continue_param: str = "continue_final_message"

    @property
    def has_calls(self) -> bool:
        return any(message.tool_calls for message in self.messages)


def prepare_chat(model: TextModel, chat: Chat, options: GenerationOptions) -> Job:
    template = _template_of(model, chat)
    chat = _with_effort(chat, template)
    # Schemas compile first, so that a bad one is reported as such, not as a bad prompt.
    answer = constraint_for(model, options.format) if options.format else None
    tools = {tool.name: constraint_for(model, tool.arguments) for tool in chat.use.allowed}
    prompt = encode_chat(model, chat, options.format)
    if chat.continue_final_message and _has_begun(chat) and prompt.start == "content":
        _check_can_follow_text(chat, options.format, template)
    if options.add_special_tokens:
        tokens = model.vocabulary.with_special_tokens(prompt.tokens)
        prompt = with_tokens(model, prompt, tokens, "add_special_tokens")
    if (keep := options.tokens_to_keep(model)) and keep < len(prompt.tokens):
        prompt = with_tokens(model, prompt, prompt.tokens[-keep:], "truncate_prompt_tokens")
    defaults = {} if chat.effort else model.prompt_options.default_chat_template_kwargs
    enables_thinking = {**defaults, **chat.template_variables}.get("enable_thinking")
    reasoning_required = chat.effort not in (None, "none") or enables_thinking
    output = OutputSpec(
        template.format,
        prompt.start,
        answer,
        tools,
        chat.use.required,
        chat.use.parallel,
        bool(reasoning_required),
        forbids_calls=not (tools or answer) and bool(chat.tools or chat.has_calls),
    )
    job = prepare(model, [prompt], chat.param, options, output)
    # A model that has seen its own calls may well make another, where an agent wants an answer.
    if output.forbids_calls and chat.has_calls:
        job = without_calls(job)
    if chat.thinking_budget is None:
        return job
    return with_thinking_budget(job, chat.thinking_budget, chat.thinking_budget_param)


def encode_chat(model: TextModel, chat: Chat, output_format: OutputFormat | None = None) -> Prompt:
    template = _template_of(model, chat)
    chat = _with_effort(chat, template)
    images = sum(len(message.images) for message in chat.messages)
    if images and not model.card.takes_images:
        reason = f"{model.name!r} cannot read images on the {model.card.engine} engine"
        raise Unsupported(chat.param, reason)
    if images > (limit := len(model.card.image_placeholders) or MAX_IMAGES):
        message = f"'{chat.param}' has {images} images, above the limit of {limit}."
        raise InvalidRequest(message, param=chat.param)
    messages = chat.messages
    has_schema = (
        output_format and output_format.kind == "json" and output_format.source != ANY_OBJECT
    )
    if output_format and has_schema and model.prompt_options.schema_in_prompt:
        messages = with_instructions(messages, output_format.render_instructions())
    defaults = model.prompt_options.default_chat_template_kwargs
    variables = {name: defaults[name] for name in defaults if name in template.variable_names}
    variables |= template.variables(chat.template_variables, chat.effort, chat.effort_param)
    settings = chat.tools if _shows_tools(model, chat) else (), variables, chat.param, chat.effort
    if not chat.continue_final_message:
        return template.encode(
            messages, *settings, add_generation_prompt=chat.add_generation_prompt
        )
    last, trigger = messages[-1], template.choice.trigger if chat.use.allowed else ""
    if last.tool_calls or last.role == "tool" or (trigger and trigger in last.content):
        raise Unsupported(chat.continue_param, "a tool call or its result cannot be continued")
    if not _has_begun(chat):
        return template.encode(messages[:-1], *settings)
    if prompt := template.encode_unfinished(messages, *settings):
        return prompt
    reason = "with these settings, the model's chat template cannot show the last message"
    raise Unsupported(chat.continue_param, reason)


def _with_effort(chat: Chat, template: ChatTemplate) -> Chat:
    is_off = chat.thinking_budget == 0 and template.can_turn_reasoning_off
    return replace(chat, effort="none") if is_off else chat


def _has_begun(chat: Chat) -> bool:
    """To continue an empty reply is to start one."""
    *earlier, last = chat.messages
    return bool(last.content or last.reasoning or last.role != "assistant" or not earlier)


def _check_can_follow_text(chat: Chat, answer: OutputFormat | None, template: ChatTemplate) -> None:
    if answer:
        reason = f"'{answer.param}' constrains a whole reply, so none of it may be given"
        raise Unsupported(chat.continue_param, reason)
    calls = template.format.calls
    if chat.use.required and not (calls and calls.after_text):
        reason = "'tool_choice' requires a call, and this model's calls cannot follow text"
        raise Unsupported(chat.continue_param, reason)


def _shows_tools(model: TextModel, chat: Chat) -> bool:
    """A model that is shown tools it may not call writes its calls into the text.

    But an agent's earlier prompts had them at the front, and are in the prefix cache. So they stay
    if a grammar can keep the model from starting a call.
    """
    excludes = model.prompt_options.exclude_tools_when_tool_choice_none
    if chat.use.allowed or excludes or not (chat.tools and chat.has_calls):
        return bool(chat.use.allowed)
    return "grammar" in model.card.features and bool(model.formats and model.formats.trigger)


def _template_of(model: TextModel, chat: Chat) -> ChatTemplate:
    require_generation(model)
    if model.templates is None:
        message = f"The model {model.name!r} has no chat template. Use /v1/completions."
        raise InvalidRequest(message, param="model")
    return model.templates.for_tools if _shows_tools(model, chat) else model.templates.default

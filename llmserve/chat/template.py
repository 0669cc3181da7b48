"""Renders a conversation with a model's chat template, and encodes it as token ids."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from llmserve.chat.capabilities import Prober
from llmserve.chat.conversation import (
    Capabilities,
    Message,
    adapt,
    serialise,
    text_before_calls,
    with_instructions,
    without_late_system,
)
from llmserve.chat.effort import EffortSettings
from llmserve.chat.formats.choice import choose_format
from llmserve.chat.formats.description import OutputSpec, ReplyFormat, Start
from llmserve.chat.formats.history import with_tools_as_text, write_calls
from llmserve.chat.formats.parser import ParsedReply
from llmserve.chat.formats.samples import Samples
from llmserve.chat.images import with_placeholders, with_result_images_from_user
from llmserve.chat.pairing import in_call_order
from llmserve.chat.prefill import unfinished_text
from llmserve.chat.renderer import Conversation, Renderer
from llmserve.chat.tools import Tool, render_instructions
from llmserve.protocol.card import ModelCard
from llmserve.protocol.errors import InvalidRequest, Unsupported
from llmserve.protocol.tasks import Image
from llmserve.tokenization.vocabulary import Vocabulary, unescape


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    images: tuple[Image, ...] = ()
    start: Start = "body"
    text: str | None = None
    """The text is set only for a backend that does not take token ids."""


class ChatTemplate:
    def __init__(
        self,
        source: str,
        card: ModelCard,
        vocabulary: Vocabulary,
        tool_parser: str = "auto",
        reasoning_parser: str = "auto",
    ) -> None:
        self._renderer = renderer = Renderer(source, card.tokenizer.special_tokens)
        self._vocabulary, self._text_input = vocabulary, card.text_input
        self._prober = Prober(renderer)
        self._efforts = EffortSettings(renderer.variables, self._prober.prompt)
        supports = self._prober.capabilities(self._efforts.variables["high"])
        samples = Samples(renderer, supports, self._efforts, vocabulary)
        hints = card.tokenizer.response_template or {}
        self.choice = choose_format(samples, hints, tool_parser, reasoning_parser)
        self.format = self.choice.format
        if self.choice.is_generic:  # The template would teach a format that cannot be read.
            supports = replace(supports, tools=False, tool_history=False, tool_role=False)
        self._supports = self._prober.with_images(supports) if card.takes_images else supports
        self._placeholders = [
            vocabulary.protect(text, vocabulary.added_tokens_in(text))
            for text in card.image_placeholders
        ]
        # A model that gets the generic format may know that format's markers as something else.
        generic = self.choice.is_generic and self.format.calls
        taught = "".join(generic.patterns()) if generic else ""
        self._own_markers = [token for token in self.format.tokens if token not in taught]

    @property
    def variable_names(self) -> Collection[str]:
        """Lists the variables that a request, or the operator, may set."""
        return self._renderer.variables

    @property
    def can_turn_reasoning_off(self) -> bool:
        return self._efforts.can_turn_off

    def variables(self, given: Mapping[str, Any], effort: str | None, param: str) -> dict[str, Any]:
        """Returns a request's template variables. `param` names the field that gave `effort`."""
        if effort == "none" and self.format.reasoning and not self._efforts.can_turn_off:
            raise Unsupported(param, "this model's chat template cannot turn reasoning off")
        variables = dict(self._efforts.variables[effort]) if effort else {}
        for name, value in given.items():
            if name in self._renderer.variables:
                variables[name] = value
            elif (name, value) != ("enable_thinking", False) or self.format.reasoning:
                reason = "it is not a variable that this model's chat template lets a request set"
                raise Unsupported(f"chat_template_kwargs.{name[:100]}", reason)
        return variables

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
        param: str = "messages",
        effort: str | None = None,
        *,
        add_generation_prompt: bool = True,
    ) -> Prompt:
        text, images = self._text(messages, tools, variables, param, effort, add_generation_prompt)
        return self._prompt(text, images, self.format.start_after(text))

    def encode_unfinished(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        variables: Mapping[str, Any],
        param: str,
        effort: str | None,
    ) -> Prompt | None:
        """Returns a prompt that ends inside the last message, or None if the template can't."""
        self._check_escapable([messages[-1].reasoning, messages[-1].content], param)

        def render(*shown: Message, for_reply: bool) -> tuple[str, tuple[Image, ...]]:
            return self._text(shown, tools, variables, param, effort, for_reply)

        found = unfinished_text(messages, self.format, render, self._vocabulary.escape)
        return found and self._prompt(*found)

    def _prompt(self, text: str, images: tuple[Image, ...], start: Start) -> Prompt:
        if not self._text_input:
            return Prompt(self._vocabulary.encode_rendered(text), images, start)
        text, tokens = self._vocabulary.to_text_input(unescape(text), self._text_input)
        return Prompt(tokens, images, start, text)

    def _text(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        variables: Mapping[str, Any] | None,
        param: str,
        effort: str | None,
        for_reply: bool,
    ) -> tuple[str, tuple[Image, ...]]:
        """Renders the conversation, with the client's text escaped, and returns its images too."""
        extra, supports = dict(variables or {}), self._supports
        if supports.needs_tools:
            extra["tools"] = []
        messages = list(map(self._extract_reasoning, in_call_order(messages)))
        definitions = [tool.serialise(supports.required_tool_fields) for tool in tools]
        if self._text_input:
            self._check_escapable([extra, definitions, serialise(messages, Capabilities())], param)
        if effort == "none" and self._efforts.off_instruction:
            messages = with_instructions(messages, self._efforts.off_instruction)
        if tools and supports.tools:
            extra["tools"] = definitions
        elif tools:
            messages = with_instructions(messages, self._instructions(tools))
        images = tuple(image for message in messages for _, image in message.images)
        turns = self._adapted(self._with_images_shown(messages) if images else messages, extra)
        escape = self._vocabulary.escape_all
        conversation, extra = escape(serialise(turns, supports)), escape(extra)
        try:
            return self._render(conversation, extra, tools, for_reply), images
        except Exception as error:  # A template is a program, and can raise anything.
            message = f"The model's chat template refused these messages: {unescape(str(error))}"
            raise InvalidRequest(message, param=param) from error

    def _check_escapable(self, given: list[Any], param: str) -> None:
        can_escape = not self._text_input or self._text_input.allows_control_text
        if not can_escape and self._vocabulary.has_control_text(given):
            reason = "it contains the text of a control token, which this backend cannot escape"
            raise Unsupported(param, reason)

    def _render(
        self,
        conversation: Conversation,
        variables: dict[str, Any],
        tools: Sequence[Tool],
        for_reply: bool,
    ) -> str:
        """Shows the tools as the client wrote them, unless the template fails on them."""
        try:
            return self._renderer.render(conversation, variables, for_reply=for_reply)
        except Exception:
            if not variables.get("tools"):
                raise
        required = self._supports.required_tool_fields
        simpler = {"tools": [tool.simplified().serialise(required) for tool in tools]}
        variables = variables | self._vocabulary.escape_all(simpler)
        return self._renderer.render(conversation, variables, for_reply=for_reply)

    def _with_images_shown(self, messages: Sequence[Message]) -> Sequence[Message]:
        if self._placeholders and not self._supports.images:
            return with_placeholders(messages, self._placeholders)
        return messages if self._supports.result_images else with_result_images_from_user(messages)

    def _adapted(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> list[Message]:
        """Returns the messages as they are if the template can show them so, or else rewritten."""
        supports = self._supports
        if not supports.developer_role:
            messages = [replace(m, role="system") if m.role == "developer" else m for m in messages]
        if not supports.late_system:
            messages = without_late_system(messages, supports)
        if not supports.tool_history:
            messages = with_tools_as_text(messages, self.choice, supports, self._protect)
        if not supports.continues_after_text:
            messages = text_before_calls(messages)
        turns = adapt(messages, supports)
        if turns != messages and self._prober.renders(supports, *messages, variables=variables):
            return list(messages)
        return turns

    def _instructions(self, tools: Sequence[Tool]) -> str:
        assert self.format.calls
        call = ("FUNCTION_NAME", '{"PARAMETER": "VALUE"}')
        example = self.choice.example or write_calls(self.format.calls, [call])
        return render_instructions(
            tools, self._protect(example), self._protect(self.choice.trigger)
        )

    def _protect(self, text: str) -> str:
        """Lets the model's own markers in `text` be encoded as their tokens."""
        return self._vocabulary.protect(text, self._own_markers)

    def _extract_reasoning(self, message: Message) -> Message:
        """Moves reasoning out of an earlier reply's content, where its markers would be escaped."""
        markers = self.format.reasoning
        if message.role != "assistant" or message.reasoning or not markers:
            return message
        if not message.content.lstrip().startswith(markers.open.strip()):
            return message
        reply = ParsedReply.of(OutputSpec(ReplyFormat(reasoning=markers), "start"), message.content)
        if not (reply.content or message.tool_calls):
            return message
        if self._supports.reasoning_key:
            return replace(message, content=reply.content, reasoning=reply.reasoning)
        # The template has no field for reasoning, so it expects to find it in the content.
        content = message.content
        for marker in map(str.strip, (markers.open, markers.close)):
            content = content.replace(marker, self._protect(marker), 1)
        return replace(message, content=content)


class ChatTemplates(NamedTuple):
    """These are one template, unless the checkpoint has a second that is named `tool_use`."""

    default: ChatTemplate
    for_tools: ChatTemplate


def load_templates(
    card: ModelCard, vocabulary: Vocabulary, tool_parser: str, reasoning_parser: str
) -> ChatTemplates | None:
    """Raises `UsageError` if a parser's name does not suit the template."""
    plain, with_tools = card.tokenizer.chat_template, card.tokenizer.tool_use_template
    if not (source := with_tools or plain):
        return None
    for_tools = ChatTemplate(source, card, vocabulary, tool_parser, reasoning_parser)
    if not (plain and with_tools):
        return ChatTemplates(for_tools, for_tools)
    return ChatTemplates(ChatTemplate(plain, card, vocabulary, "auto", reasoning_parser), for_tools)

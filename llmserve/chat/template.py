"""Renders a conversation with a model's chat template, and encodes it as token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from llmserve.chat.conversation import (
    Capabilities,
    Message,
    ToolCall,
    adapt,
    serialise,
    with_instructions,
)
from llmserve.chat.reasoning import ReasoningMarkers, ReasoningParser, reasoning_markers_for
from llmserve.chat.tools import HERMES, NO_PARAMETERS, Tool, render_instructions, tool_format_for
from llmserve.protocol.card import TextInput, TokenizerCard
from llmserve.protocol.errors import InvalidRequest, Unsupported
from llmserve.protocol.tasks import Image
from llmserve.tokenization.vocabulary import Vocabulary, unescape

# The renderer sets or reads these variables, so with one a request could replace the conversation.
_RESERVED = frozenset(
    {
        *("messages", "conversations", "tools", "custom_tools", "documents", "chat_template"),
        *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
        *("raise_exception", "strftime_now", "namespace", "range", "dict", "loop", "self"),
    }
)


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    images: tuple[Image, ...] = ()
    reasoning: ReasoningMarkers | None = None
    text: str | None = None
    """The text is set only for a backend that does not take token ids."""


class ChatTemplate:
    def __init__(
        self,
        card: TokenizerCard,
        vocabulary: Vocabulary,
        tool_parser: str,
        reasoning_parser: str = "auto",
        text_input: TextInput | None = None,
    ) -> None:
        self._source = source = card.chat_template or ""
        self._special_tokens = card.special_tokens
        self._vocabulary = vocabulary
        self._text_input = text_input
        self._reasoning = reasoning_markers_for(source, reasoning_parser)
        names = {text for _, kind, text in jinja2.Environment().lex(source) if kind == "name"}
        self._variables = {name for name in names - _RESERVED if not name.endswith("_token")}

        self._supports = self._probe_capabilities()
        native_format = tool_format_for(source, tool_parser)
        self.tool_format = native_format or HERMES
        if native_format is None:  # The template would teach a format that we cannot read.
            self._supports = replace(self._supports, tools=False, tool_history=False)

    def variables(self, given: Mapping[str, Any], effort: str | None, param: str) -> dict[str, Any]:
        """Returns a request's template variables. `param` names the field that gave `effort`."""
        variables: dict[str, Any] = {}
        if effort:
            implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
            variables = {name: implied[name] for name in implied.keys() & self._variables}
            if not variables and (effort != "none" or self._reasoning):
                raise Unsupported(param, "this model's chat template has no setting for it")
        for name, value in given.items():
            if name in self._variables:
                variables[name] = value
            elif (name, value) != ("enable_thinking", False) or self._reasoning:
                reason = "it is not a variable that this model's chat template lets a request set"
                raise Unsupported(f"chat_template_kwargs.{name[:100]}", reason)
        return variables

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
        param: str = "messages",
    ) -> Prompt:
        extra, messages = dict(variables or {}), list(map(self._extract_reasoning, messages))
        definitions = [tool.serialise() for tool in tools]
        if self._text_input and not self._text_input.allows_control_text:
            # This comes before the tool instructions are added, as they may contain a marker.
            given = [extra, definitions, [serialise(turn, Capabilities()) for turn in messages]]
            if self._vocabulary.escape_all(given) != given:
                reason = "it contains the text of a control token, which this backend cannot escape"
                raise Unsupported(param, reason)
        if tools and self._supports.tools:
            extra["tools"] = definitions
        elif tools:
            messages = with_instructions(messages, render_instructions(tools, self.tool_format))
        turns = adapt(messages, self._supports, self.tool_format)
        conversation = [serialise(turn, self._supports) for turn in turns]
        escaped = self._vocabulary.escape_all(conversation), self._vocabulary.escape_all(extra)
        try:
            text = self._render(*escaped)
        except Exception as error:  # A template is a program, and can raise anything.
            reason = unescape(str(error))
            message = f"The model's chat template refused these messages: {reason}"
            raise InvalidRequest(message, param=param) from error
        images = tuple(image for turn in turns for _, image in turn.images)
        reasoning = self._reasoning.for_prompt(text) if self._reasoning else None
        if not self._text_input:
            return Prompt(self._vocabulary.encode_rendered(text), images, reasoning)
        text, tokens = self._vocabulary.to_text_input(unescape(text), self._text_input)
        return Prompt(tokens, images, reasoning, text)

    def _extract_reasoning(self, message: Message) -> Message:
        """Moves reasoning out of an earlier reply's content, where its markers would be escaped."""
        if message.role != "assistant" or not self._reasoning or message.reasoning:
            return message
        reasoning, content = ReasoningParser(self._reasoning).feed(message.content)
        if content or message.tool_calls:
            return replace(message, content=content, reasoning=reasoning)
        return message

    def _render(self, conversation: list[dict[str, Any]], extra: dict[str, Any]) -> str:
        variables: dict[str, Any] = extra | self._special_tokens
        # transformers renders in Jinja's immutable sandbox.
        rendered: Any = render_jinja_template(
            [conversation], chat_template=self._source, add_generation_prompt=True, **variables
        )
        return str(rendered[0][0])

    def _probe_capabilities(self) -> Capabilities:
        """Renders sample conversations, to see which of them the template drops or rejects."""
        ask, again = Message("user", "<ask>"), Message("user", "<again>")
        system, late = Message("system", "<system>"), Message("system", "<late>")
        answer = Message("assistant", "<answer>")
        renders = self._renders
        plain = Capabilities(content_parts=not renders(Capabilities(), ask))

        def calling(*ids: str, text: str = "") -> list[Message]:
            calls = tuple(ToolCall(call_id, f"tool_{call_id}", '{"a": 1}') for call_id in ids)
            results = [Message("tool", f"<{call.id}>", tool_call_id=call.id) for call in calls]
            return [ask, Message("assistant", text, tool_calls=calls), *results]

        return replace(
            plain,
            # ChatML templates echo any role, including those that the model has never seen.
            developer_role="developer" in self._source
            and renders(plain, Message("developer", "<developer>"), ask),
            # Mistral Nemo's template renders it only when the last message is the user's.
            system_role=renders(plain, system, ask) and renders(plain, system, ask, answer),
            late_system=renders(plain, system, ask, answer, late, again),
            repeated_roles=renders(plain, ask, again),
            assistant_first=renders(plain, answer, ask),
            names=renders(plain, replace(ask, name="<name>")),
            tools=renders(plain, ask, tool=Tool("tool_0", "", NO_PARAMETERS, False, "")),
            tool_history=renders(plain, *calling("1")),
            text_with_calls=renders(plain, *calling("1", text="<text>")),
            parallel_calls=renders(plain, *calling("1", "2")),
            any_call_id=renders(replace(plain, any_call_id=True), *calling("1")),
        )

    def _renders(
        self, supports: Capabilities, *messages: Message, tool: Tool | None = None
    ) -> bool:
        try:
            conversation = [serialise(message, supports) for message in messages]
            prompt = self._render(conversation, {"tools": [tool.serialise()]} if tool else {})
        except Exception:
            return False
        named = [tool, *(call for message in messages for call in message.tool_calls), *messages]
        expected = [item.name or "" for item in named if item] + [m.content for m in messages]
        return all(text in prompt for text in expected)

"""A model's chat template: what it can express, and rendering a conversation to token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from llmserve.chat import tools as tool_formats
from llmserve.chat.conversation import Dialect, Message, ToolCall, adapt, instructed, spell
from llmserve.chat.reasoning import Thinking, ThoughtSplitter, thinking_for
from llmserve.chat.tools import HERMES, NO_PARAMETERS, Tool
from llmserve.protocol.card import TextInput, TokenizerCard
from llmserve.protocol.errors import InvalidRequest, Unsupported
from llmserve.protocol.tasks import Image
from llmserve.tokenization.vocabulary import Vocabulary, unescape

# What the renderer sets or reads. With one of these a request could replace the conversation.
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
    thinking: Thinking | None = None
    text: str | None = None
    """For a backend that takes no ids."""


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
        self._thinking = thinking_for(source, reasoning_parser)
        names = {text for _, kind, text in jinja2.Environment().lex(source) if kind == "name"}
        self._variables = {name for name in names - _RESERVED if not name.endswith("_token")}

        self._dialect = self._probe()
        own_format = tool_formats.format_for(source, tool_parser)
        self.tool_format = own_format or HERMES
        if own_format is None:  # The template would teach a format that we cannot read.
            self._dialect = replace(self._dialect, tools=False, tool_history=False)

    def variables(self, given: Mapping[str, Any], effort: str | None, param: str) -> dict[str, Any]:
        """What a request may set in this template. `param` is its name for `effort`."""
        variables: dict[str, Any] = {}
        if effort:
            implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
            variables = {name: implied[name] for name in implied.keys() & self._variables}
            if not variables and (effort != "none" or self._thinking):
                raise Unsupported(param, "this model's chat template has no setting for it")
        for name, value in given.items():
            if name in self._variables:
                variables[name] = value
            elif (name, value) != ("enable_thinking", False) or self._thinking:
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
        extra, messages = dict(variables or {}), list(map(self._thought_apart, messages))
        if self._text_input and not self._text_input.allows_control_text:
            # Before our own words are added, which may name a marker and mean it.
            given = [extra, [t.spell() for t in tools], [spell(m, Dialect()) for m in messages]]
            if self._vocabulary.escape_all(given) != given:
                reason = "its text spells a control token, which this backend would take for one"
                raise Unsupported(param, reason)
        if tools and self._dialect.tools:
            extra["tools"] = [tool.spell() for tool in tools]
        elif tools:
            messages = instructed(messages, tool_formats.describe(tools, self.tool_format))
        turns = adapt(messages, self._dialect, self.tool_format)
        conversation = [spell(turn, self._dialect) for turn in turns]
        shielded = self._vocabulary.escape_all(conversation), self._vocabulary.escape_all(extra)
        try:
            text = self._render(*shielded)
        except Exception as error:  # A template is a program, and can raise anything.
            reason = unescape(str(error))
            raise InvalidRequest(
                f"The model's chat template refused these messages: {reason}", param=param
            ) from error
        images = tuple(image for turn in turns for _, image in turn.images)
        thinking = self._thinking.after(text) if self._thinking else None
        if not self._text_input:
            return Prompt(self._vocabulary.encode_rendered(text), images, thinking)
        text, tokens = self._vocabulary.as_text(unescape(text), self._text_input)
        return Prompt(tokens, images, thinking, text)

    def _thought_apart(self, message: Message) -> Message:
        """Some clients keep past thinking in the text, where its markers would be shielded."""
        if message.role != "assistant" or not self._thinking or message.reasoning:
            return message
        thought, reply = ThoughtSplitter(self._thinking).feed(message.content)
        return (
            replace(message, content=reply, reasoning=thought)
            if reply or message.tool_calls
            else message
        )

    def _render(self, conversation: list[dict[str, Any]], extra: dict[str, Any]) -> str:
        variables: dict[str, Any] = extra | self._special_tokens
        # transformers renders in Jinja's immutable sandbox.
        rendered: Any = render_jinja_template(
            [conversation],
            chat_template=self._source,
            add_generation_prompt=True,
            **variables,
        )
        return str(rendered[0][0])

    def _probe(self) -> Dialect:
        """Learn the dialect by rendering samples: templates drop what they don't know, or raise."""
        ask, again = Message("user", "<ask>"), Message("user", "<again>")
        system, answer = Message("system", "<system>"), Message("assistant", "<answer>")
        plain = Dialect(content_parts=not self._shows(Dialect(), ask))

        def calling(*ids: str, text: str = "") -> list[Message]:
            calls = tuple(ToolCall(each, f"tool_{each}", '{"a": 1}') for each in ids)
            results = [Message("tool", f"<{each}>", tool_call_id=each) for each in ids]
            return [ask, Message("assistant", text, tool_calls=calls), *results]

        return replace(
            plain,
            # ChatML templates echo any role, including those that the model has never seen.
            developer="developer" in self._source
            and self._shows(plain, Message("developer", "<developer>"), ask),
            # Mistral Nemo's shows it only when the last message is the user's.
            system=self._shows(plain, system, ask) and self._shows(plain, system, ask, answer),
            late_system=self._shows(plain, system, ask, answer, Message("system", "<late>"), again),
            repeated_roles=self._shows(plain, ask, again),
            assistant_first=self._shows(plain, answer, ask),
            names=self._shows(plain, replace(ask, name="<name>")),
            tools=self._shows(plain, ask, tool=Tool("tool_0", "", NO_PARAMETERS, False, "")),
            tool_history=self._shows(plain, *calling("1")),
            text_with_calls=self._shows(plain, *calling("1", text="<text>")),
            parallel_calls=self._shows(plain, *calling("1", "2")),
            any_call_id=self._shows(replace(plain, any_call_id=True), *calling("1")),
        )

    def _shows(self, dialect: Dialect, *messages: Message, tool: Tool | None = None) -> bool:
        try:
            conversation = [spell(message, dialect) for message in messages]
            prompt = self._render(conversation, {"tools": [tool.spell()]} if tool else {})
        except Exception:
            return False
        named = [tool, *(call for message in messages for call in message.tool_calls), *messages]
        expected = [each.name or "" for each in named if each] + [m.content for m in messages]
        return all(text in prompt for text in expected)

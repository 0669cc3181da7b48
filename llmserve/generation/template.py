"""A model's chat template: what it can express, and rendering it to token ids."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from llmserve.generation.conversation import Dialect, Message, ToolCall, adapt, spell
from llmserve.generation.errors import InvalidRequest
from llmserve.generation.vocabulary import Vocabulary, unshield


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str], vocabulary: Vocabulary) -> None:
        self._source = source
        self._special_tokens = special_tokens
        self._vocabulary = vocabulary
        self.dialect = self._probe()

    def encode(self, messages: Sequence[Message]) -> list[int]:
        conversation = self._shield(adapt(messages, self.dialect))
        try:
            prompt = self._render(conversation)
        except Exception as error:  # A template is a program, and can raise anything.
            reason = unshield(str(error))
            raise InvalidRequest(
                f"The model's chat template refused these messages: {reason}", param="messages"
            ) from error
        return self._vocabulary.encode_rendered(prompt)

    def _render(self, conversation: list[dict[str, Any]]) -> str:
        # transformers renders in Jinja's immutable sandbox.
        rendered: Any = render_jinja_template(
            [conversation],
            chat_template=self._source,
            add_generation_prompt=True,
            **self._special_tokens,  # type: ignore[arg-type]
        )
        return str(rendered[0][0])

    def _shield(self, value: Any) -> Any:
        match value:
            case str():
                return self._vocabulary.shield(value)
            case list():
                return [self._shield(item) for item in value]
            case dict():
                return {self._shield(key): self._shield(item) for key, item in value.items()}
        return value

    def _probe(self) -> Dialect:
        """Learn the dialect by rendering samples: templates drop what they don't know, or raise."""
        ask, answer, again = (
            Message("user", "<ask>"),
            Message("assistant", "<answer>"),
            Message("user", "<again>"),
        )
        system = Message("system", "<system>")
        plain = Dialect(content_parts=not self._shows(Dialect(), ask))

        def calling(*ids: str) -> list[Message]:
            calls = tuple(ToolCall(each, f"tool_{each}", '{"a": 1}') for each in ids)
            results = [Message("tool", f"<{each}>", tool_call_id=each) for each in ids]
            return [ask, Message("assistant", "", tool_calls=calls), *results]

        return replace(
            plain,
            # ChatML templates echo any role, including those that the model has never seen.
            developer="developer" in self._source
            and self._shows(plain, Message("developer", "<developer>"), ask),
            system=self._shows(plain, system, ask),
            late_system=self._shows(plain, system, ask, answer, Message("system", "<late>"), again),
            repeated_roles=self._shows(plain, ask, again),
            assistant_first=self._shows(plain, answer, ask),
            names=self._shows(plain, replace(ask, name="<name>")),
            tool_history=self._shows(plain, *calling("1")),
            parallel_calls=self._shows(plain, *calling("1", "2")),
            any_call_id=self._shows(replace(plain, any_call_id=True), *calling("1")),
        )

    def _shows(self, dialect: Dialect, *messages: Message) -> bool:
        try:
            prompt = self._render([spell(message, dialect) for message in messages])
        except Exception:
            return False
        return all(
            text in prompt
            for message in messages
            for text in (message.content, message.name or "", *(c.name for c in message.tool_calls))
        )

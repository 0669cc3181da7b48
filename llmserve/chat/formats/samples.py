"""Renders sample turns through a chat template, to see what its model was trained to write."""

import json
from dataclasses import replace
from typing import Any

from llmserve.chat.conversation import Capabilities, Message, ToolCall, serialise
from llmserve.chat.effort import EffortSettings
from llmserve.chat.formats.patterns import Lexer, padding_of, without_prefix
from llmserve.chat.renderer import Renderer
from llmserve.chat.tools import NO_PARAMETERS, Tool
from llmserve.tokenization.vocabulary import Vocabulary

# No template holds these words, so each can be found again in what it renders.
QUESTION, REASONING, CONTENT = "Qq1q", "Rr1r", "Cc1c"
FIRST_NAME, SECOND_NAME = "fn_aa", "fn_bb"
CALL_IDS = ("idAAAAAAA", "idBBBBBBB")

_TYPES = {"key_s": "string", "key_t": "string", "key_m": "number", "key_n": "number"}
_TYPES |= {"key_b": "boolean", "key_l": "array", "key_o": "object", "key_z": "null"}
_PROPERTIES: dict[str, Any] = {
    k: {"type": t, "description": "A value."} for k, t in sorted(_TYPES.items())
}
_PROPERTIES["key_l"]["items"] = {"type": "object"}
_SCHEMA = json.dumps({"type": "object", "properties": _PROPERTIES, "required": []})
TOOLS = [Tool(name, "A tool.", _SCHEMA, False, "tools") for name in (FIRST_NAME, SECOND_NAME)]

Arguments = dict[str, Any]


class Samples:
    def __init__(
        self,
        renderer: Renderer,
        supports: Capabilities,
        efforts: EffortSettings,
        vocabulary: Vocabulary,
    ) -> None:
        self.renderer, self.supports, self.vocabulary = renderer, supports, vocabulary
        self._efforts = efforts
        self._tools = {"tools": [tool.serialise() for tool in TOOLS]} if supports.tools else {}
        if supports.tools and self.prompt(None) is None:  # Some templates cannot list an array.
            plain = (replace(tool, parameters=NO_PARAMETERS) for tool in TOOLS)
            self._tools = {"tools": [tool.serialise() for tool in plain]}
        self._end_tokens = list(
            filter(None, (vocabulary.decode([t]) for t in vocabulary.end_tokens))
        )
        self._tails = {effort: _tail(self.prompt(effort)) for effort in (None, "high", "none")}
        # Some templates turn reasoning off by adding a word to the user's message.
        on, off = (self._tails[effort] or "" for effort in ("high", "none"))
        self._tails["none"] = off[max(0, off.find(on.strip()[:3])) :]
        turns = [self._turn(CONTENT), self._turn(CONTENT, REASONING)]
        turns += [self._turn("", REASONING, {"key_s": "s"}, {}), self._turn("", None, {})]
        texts = list(filter(None, [*self._tails.values(), *turns]))
        self.lexer = Lexer(vocabulary.added_tokens_in(renderer.source + "".join(texts)))
        self.header = self.lexer.common_prefix(*texts) if texts else ""
        """The prompt has this text between the user's message and the reply, whatever the reply."""

    def prompt(self, effort: str | None, *, has_tools: bool = True) -> str | None:
        messages = [Message("user", QUESTION)]
        if effort == "none" and self._efforts.off_instruction:
            messages.insert(0, Message("system", self._efforts.off_instruction))
        variables = self._efforts.variables[effort] if effort else {}
        variables = self._tools | variables if has_tools else variables
        return self.renderer.attempt(serialise(messages, self.supports), variables)

    def after_header(self, effort: str | None) -> str:
        """Returns what the prompt for this effort adds to the header."""
        return (without_prefix(self._tails[effort] or "", self.header) or "").lstrip()

    def reply(
        self, content: str = "", reasoning: str | None = None, *calls: Arguments
    ) -> str | None:
        """Returns a turn from the header to its end token, or None if the template refuses it."""
        text = self.whole_reply(content, reasoning, *calls)
        return (
            text
            and text[: min([len(text), *(text.find(t) for t in self._end_tokens if t in text)])]
        )

    def whole_reply(self, content: str, reasoning: str | None, *calls: Arguments) -> str | None:
        if (
            text := without_prefix(self._turn(content, reasoning, *calls) or "", self.header)
        ) is None:
            return None
        # The prompt may end with whitespace, which the model then does not write.
        rest = without_prefix(self._tails["high"] or "", self.header) or ""
        return text.removeprefix(padding_of(rest)[0]) or None

    def has_end_token(self, text: str | None) -> bool:
        return any(token in (text or "") for token in self._end_tokens)

    def drops_text_before(self, marker: str) -> bool:
        """Returns whether the template leaves out what precedes this marker in an earlier reply."""
        reply = Message("assistant", f"{REASONING}{marker}{CONTENT}")
        messages = [Message("user", "a"), reply, Message("user", "b"), Message("assistant", "c")]
        conversation = serialise([*messages, Message("user", "d")], self.supports)
        prompt = self.renderer.attempt(conversation, self._tools) or ""
        return CONTENT in prompt and REASONING not in prompt

    def _turn(
        self, content: str = "", reasoning: str | None = None, *calls: Arguments
    ) -> str | None:
        if calls and not self.supports.tool_history:
            return None
        arguments = (json.dumps(call, ensure_ascii=False) for call in calls)
        named = zip(CALL_IDS, (FIRST_NAME, SECOND_NAME), arguments, strict=False)
        tool_calls = tuple(ToolCall(*call) for call in named)
        turn = Message("assistant", content, tool_calls=tool_calls, reasoning=reasoning)
        conversation = serialise([Message("user", QUESTION), turn], self.supports)
        variables = self._tools | self._efforts.variables["high"]
        return _tail(self.renderer.attempt(conversation, variables, for_reply=False))


def _tail(text: str | None) -> str | None:
    return text.rpartition(QUESTION)[2] if text and QUESTION in text else None

"""Finds out what a chat template can express, by seeing which samples it drops or refuses."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from llmserve.chat.conversation import Capabilities, Message, ToolCall, serialise
from llmserve.chat.renderer import Renderer
from llmserve.chat.tools import Tool
from llmserve.protocol.tasks import Image

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = Tool("probe_tool", "A tool.", json.dumps(_PARAMETERS), False, "")
_ASK, _ANSWER, _SYSTEM = (Message(role, "-") for role in ("user", "assistant", "system"))


class Prober:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._variables: dict[str, Any] = {}
        # A `tool_use` template may refuse to run without tools.
        as_parts = Capabilities(content_parts=True)
        if not (self.renders(Capabilities(), _ASK) or self.renders(as_parts, _ASK)):
            self._variables = {"tools": [_TOOL.serialise()]}
        self._plain = Capabilities() if self.renders(Capabilities(), _ASK) else as_parts
        if not self.renders(self._plain, _ASK, _ANSWER, _ASK):
            self._plain = replace(self._plain, needs_reasoning=True)

    def prompt(self, variables: Mapping[str, Any], system: str) -> str | None:
        messages = [Message("system", system), _ASK] if system else [_ASK]
        return self._renderer.attempt(
            serialise(messages, self._plain), self._variables | {**variables}
        )

    def capabilities(self, reasoning_on: Mapping[str, Any]) -> Capabilities:
        renders, plain = self.renders, self._plain
        supports = replace(
            plain,
            # ChatML templates echo any role, including those that the model has never seen.
            developer_role="developer" in self._renderer.source
            and renders(plain, Message("developer", "-"), _ASK),
            # Mistral Nemo's template renders it only when the last message is the user's.
            system_role=renders(plain, _SYSTEM, _ASK) and renders(plain, _SYSTEM, _ASK, _ANSWER),
            repeated_roles=renders(plain, _ASK, _ASK),
            assistant_first=renders(plain, _ANSWER, _ASK),
            empty_reply=renders(plain, _ASK, replace(_ANSWER, content=""), _ASK),
            names=renders(plain, replace(_ASK, name="-")),
            tool_role=renders(plain, _ASK, _ANSWER, Message("tool", "-", tool_call_id="1")),
            tools=self._shows(_TOOL),
            needs_tools=bool(self._variables),
            required_tool_fields=tuple(filter(self._requires, ("description", "parameters"))),
        )
        supports = self._with_reasoning(self._with_tool_history(supports), reasoning_on)
        return replace(supports, late_system=self._keeps_system_in_place(supports))

    def with_images(self, supports: Capabilities) -> Capabilities:
        def shows(*messages: Message) -> bool:
            def prompt(count: int) -> str:
                last = replace(messages[-1], images=((0, Image(b"")),) * count)
                conversation = serialise([*messages[:-1], last], supports)
                return self._renderer.attempt(conversation, self._variables) or ""

            # A template that expects text prints a list of parts as it is, or as JSON.
            has_part = re.search("""["']type["']: ?["']image["']""", with_one := prompt(1))
            return len(with_one) > len(prompt(0)) and not has_part

        in_results = supports.tool_history and shows(*_loop("1"))
        return replace(supports, images=shows(_ASK), result_images=in_results)

    def renders(
        self, supports: Capabilities, *messages: Message, variables: Mapping[str, Any] = {}
    ) -> bool:
        """Returns whether the template shows every part of a conversation with this outline."""
        expected: list[str] = []

        def tag(text: str | None) -> str:
            expected.append(f"tag{len(expected)}z" if text else "")
            return expected[-1]

        tagged = [
            replace(
                message,
                content=tag(message.content),
                name=tag(message.name) if message.role == "user" else message.name,
                tool_calls=tuple(replace(call, name=tag(call.name)) for call in message.tool_calls),
                images=(),
            )
            for message in messages
        ]
        prompt = self._renderer.attempt(
            serialise(tagged, supports), self._variables | {**variables}
        )
        return prompt is not None and all(text in prompt for text in expected)

    def _keeps_system_in_place(self, supports: Capabilities) -> bool:
        """Some templates gather every system message at the front, or repeat the last one there."""
        before = _loop("1") if supports.tool_history else [_ASK, _ANSWER]
        early, late = replace(before[-1], content="<early>"), Message("system", "<late>")
        for after in ([], [_ASK], [_ANSWER, _ASK]):
            messages = [_SYSTEM, *before[:-1], early, late, *after]
            prompt = self._renderer.attempt(serialise(messages, supports), self._variables) or ""
            if not 0 <= prompt.find("<early>") < prompt.find("<late>"):
                return False
        return self.renders(supports, _SYSTEM, _ASK, _ANSWER, _SYSTEM, _ASK)

    def _shows(self, tool: Tool) -> bool:
        return tool.name in (self.prompt({"tools": [tool.serialise()]}, "") or "")

    def _requires(self, field: str) -> bool:
        others = {name: value for name, value in _TOOL.summary.items() if name != field}
        return not self._shows(replace(_TOOL, given=others))

    def _with_tool_history(self, supports: Capabilities) -> Capabilities:
        for as_text, ids in itertools.product((False, True), ("any", "short", "named")):
            found = replace(supports, arguments_as_text=as_text, call_ids=ids)  # type: ignore[arg-type]
            # A template that wants text may print an object too, but in Python's syntax.
            prompt = self._renderer.attempt(serialise(_loop("1"), found), self._variables) or ""
            if self.renders(found, *_loop("1")) and "{'key': 'value'}" not in prompt:
                null = replace(found, null_content=True)
                shorter = self._renderer.attempt(serialise(_loop("1"), null), self._variables)
                return replace(
                    found,
                    null_content=shorter is not None and len(shorter) < len(prompt),
                    tool_history=True,
                    text_with_calls=self.renders(found, *_loop("1", text="-")),
                    continues_after_text=not self._ends_turn_after_text(found),
                    parallel_calls=self.renders(found, *_loop("1", "2")),
                )
        return supports

    def _ends_turn_after_text(self, supports: Capabilities) -> bool:
        """Returns whether text beside a call is rendered after the call's result."""
        ask, turn, result = _loop("1", text="<text>")
        conversation = serialise([ask, turn, replace(result, content="<result>")], supports)
        prompt = self._renderer.attempt(conversation, self._variables) or ""
        return 0 <= prompt.find("<result>") < prompt.find("<text>")

    def _with_reasoning(self, supports: Capabilities, on: Mapping[str, Any]) -> Capabilities:
        def shows(found: Capabilities, messages: Sequence[Message], for_reply: bool) -> bool:
            conversation, variables = serialise(messages, found), self._variables | {**on}
            prompt = self._renderer.attempt(conversation, variables, for_reply=for_reply) or ""
            # A template that expects text prints a list of parts as it is.
            return "<why>" in prompt and not re.search("""thinking["']: ["']<why>""", prompt)

        last_turn = [_ASK, replace(_ANSWER, reasoning="<why>")]
        for key in ("reasoning_content", "reasoning", "thinking", "part"):
            found = replace(supports, reasoning_key=key)
            if shows(found, _loop("1", reasoning="<why>"), True):
                together = shows(found, _loop("1", text="-", reasoning="<why>"), True)
                return replace(found, reasoning_beside_text=together)
            if shows(found, last_turn, False):
                return found
        return supports


def _loop(*ids: str, text: str = "", reasoning: str | None = None) -> list[Message]:
    calls = tuple(ToolCall(call_id, _TOOL.name, '{"key": "value"}') for call_id in ids)
    results = [Message("tool", "-", tool_call_id=call_id) for call_id in ids]
    return [_ASK, Message("assistant", text, tool_calls=calls, reasoning=reasoning), *results]

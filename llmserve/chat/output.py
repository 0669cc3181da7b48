"""Describes a reply (reasoning, then text or tool calls), and writes its Lark grammar."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from llmserve.chat.reasoning import ReasoningMarkers
from llmserve.chat.tools import HERMES, ToolFormat
from llmserve.constraints.constraint import Constraint
from llmserve.constraints.grammar import literal, regex_rule
from llmserve.tokenization.vocabulary import Vocabulary

_ANYTHING = "(?s:.*)"
_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] |.')
# Llama 3 may write this before a call.
_LLAMA_CALL_TAG = "<|python_tag|>"


@dataclass(frozen=True)
class OutputSpec:
    reasoning: ReasoningMarkers | None = None
    answer: Constraint | None = None
    """Constrains the reply's text. If it is None, any text is allowed."""
    tools: Mapping[str, Constraint] = field(default_factory=dict)
    """Maps each tool that may be called to the constraint on its arguments."""
    tool_format: ToolFormat = HERMES
    call_required: bool = False
    parallel_calls: bool = True
    reasoning_required: bool = False
    """The request asked for reasoning, so a constraint may not rule it out."""

    @property
    def is_constrained(self) -> bool:
        return bool(self.answer or self.tools)

    @property
    def markers(self) -> tuple[str, ...]:
        reasoning = (self.reasoning.start, self.reasoning.end) if self.reasoning else ()
        return (*reasoning, *(self.tool_format.markers if self.tools else ()))


def grammar_for(output: OutputSpec, vocabulary: Vocabulary) -> str | None:
    return _GrammarWriter(output, vocabulary).write() if output.is_constrained else None


class _GrammarWriter:
    """Writes rules that suit llguidance's lexer, which is greedy and never backtracks."""

    def __init__(self, output: OutputSpec, vocabulary: Vocabulary) -> None:
        self._output = output
        self._vocabulary = vocabulary
        self._rules: dict[str, str] = {}

    def write(self) -> str:
        output = self._output
        replies = [self._calls()] if output.tools else []
        if not output.call_required:
            answer = output.answer
            replies.append(self._rule("answer", answer.rule) if answer else self._text())
        # A matcher knows one end token, and models such as Gemma end a turn with another.
        ends = " | ".join(f"<[{token}]>" for token in self._vocabulary.end_tokens[1:])
        start = f"{self._reasoning()} ({' | '.join(replies)})" + (f" ({ends})?" if ends else "")
        rules = {"start": start, **self._rules}
        return "".join(f"{name}: {rule}\n" for name, rule in rules.items())

    def _reasoning(self) -> str:
        if not (reasoning := self._output.reasoning):
            return ""
        body = self._text_up_to("THOUGHT", reasoning.end, _free_text(reasoning.end)) + r" /\n\n?/?"
        return body if reasoning.opened_by_prompt else f"({self._marker(reasoning.start)} {body})?"

    def _text(self) -> str:
        """Matches free text that does not start like reasoning or a call. Calls may follow it."""
        tool_format, reasoning = self._output.tool_format, self._output.reasoning
        openers = [re.escape(reasoning.start), r"\n"] if reasoning else []
        if tool_format.trigger:
            text = _free_text(tool_format.trigger, not_starting=openers)
            before_calls = self._text_up_to("TEXT", tool_format.trigger, text)
            return f"TEXT? | {before_calls} after_trigger"
        # A call with other whitespace is not constrained, but is still parsed and verified.
        heads = (tool_format.opening + name + tool_format.middle for name in self._output.tools)
        openers += map(_spaces_optional, heads)
        return self._rule("TEXT", _free_text(not_starting=openers)) + "?"

    def _calls(self) -> str:
        output, tool_format = self._output, self._output.tool_format
        for index, arguments in enumerate(output.tools.values()):
            self._rule(f"arguments_{index}", arguments.rule)

        def call(before_name: str, to_rule: Callable[[str], str]) -> str:
            heads = (to_rule(before_name + name + tool_format.middle) for name in output.tools)
            return "(" + " | ".join(f"{head} arguments_{i}" for i, head in enumerate(heads)) + ")"

        more = call(tool_format.between, self._fixed) + "*" if output.parallel_calls else ""
        rest = f"{more} {self._fixed(tool_format.closing)}"
        if tool_format.trigger:
            first = call(tool_format.opening.removeprefix(tool_format.trigger), self._fixed)
            after_trigger = self._rule("after_trigger", f"{first} {rest}")
            return f"{self._marker(tool_format.trigger)} {after_trigger}"
        first = call(tool_format.opening, _as_json_lexemes if output.answer else self._fixed)
        python_tag = self._special_token(_LLAMA_CALL_TAG)
        return f"{python_tag}? {first} {rest}" if python_tag else f"{first} {rest}"

    def _fixed(self, text: str) -> str:
        """Matches the tool format's fixed text, in which spaces are optional."""
        markers = self._output.tool_format.markers
        parts = re.split(f"({'|'.join(map(re.escape, markers))})", text) if markers else [text]
        return " ".join(
            self._marker(part) if part in markers else regex_rule(_spaces_optional(part))
            for part in parts
            if part
        )

    def _marker(self, text: str) -> str:
        """Matches a marker as its token, or as the plain text that our generic prompt shows."""
        special = self._special_token(text)
        return f"({special} | {literal(text)})" if special else literal(text)

    def _special_token(self, text: str) -> str | None:
        """Returns a reference to the token for `text`, if llguidance treats it as special."""
        token = self._vocabulary.added_token(text)
        tokenizer = self._vocabulary.llguidance_tokenizer
        return f"<[{token}]>" if token is not None and tokenizer.is_special_token(token) else None

    def _text_up_to(self, name: str, marker: str, text: str) -> str:
        self._rule(name, text)
        as_text = self._rule(f"{name}_AND_MARKER", f"{name}? {literal(marker)}")
        special = self._special_token(marker)
        return f"({name}? {special} | {as_text})" if special else as_text

    def _rule(self, name: str, rule: str) -> str:
        self._rules[name] = rule
        return name


def _free_text(without: str | None = None, not_starting: Sequence[str] = ()) -> str:
    banned = [*not_starting, *([_ANYTHING + re.escape(without)] if without else [])]
    return " & ~".join(["/(?s:.+)/", *(regex_rule(start + _ANYTHING) for start in banned)])


def _spaces_optional(text: str) -> str:
    """Returns a regex that matches `text` with or without each of its spaces."""
    return re.escape(text).replace("\\\n", r"\n").replace("\\ ", " ?")


def _as_json_lexemes(text: str) -> str:
    """Splits a call's opening into JSON's lexemes, so that a JSON answer stays possible."""
    return " ".join(
        regex_rule(_spaces_optional(lexeme)) if " " in lexeme else literal(lexeme)
        for lexeme in _JSON_LEXEME.findall(text)
    )

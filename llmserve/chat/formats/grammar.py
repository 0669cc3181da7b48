"""Writes the grammar of a whole reply: reasoning, then text, an answer or tool calls."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from llmserve.chat.formats.custom_grammar import custom_arguments
from llmserve.chat.formats.description import NAME, CallFormat, OutputSpec
from llmserve.chat.formats.lark import Lark, either
from llmserve.chat.formats.parameter_grammar import ParameterGrammar, UnwritableKey
from llmserve.chat.formats.patterns import lexer_for
from llmserve.constraints.constraint import Constraint
from llmserve.constraints.grammar import Tokens, grammar_error, json_rule
from llmserve.protocol.errors import InvalidRequest, Unsupported

_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] ?|\S')
_NEWLINES = "\n\n"


def grammar_for(output: OutputSpec, vocabulary: Tokens) -> str | None:
    return (
        _Writer(output, vocabulary).grammar()
        if output.is_constrained or output.forbids_calls
        else None
    )


def checked_grammar(output: OutputSpec, vocabulary: Tokens) -> str | None:
    """Each part has been checked alone, but the limits on a grammar's size apply to the whole."""
    grammar = grammar_for(output, vocabulary)
    if grammar and output.tools and (error := grammar_error(grammar, vocabulary)):
        raise InvalidRequest(f"These 'tools' cannot be enforced together: {error}", param="tools")
    return grammar


class _Writer:
    def __init__(self, output: OutputSpec, vocabulary: Tokens) -> None:
        self._output, self._format = output, output.format
        self._lark = Lark(output.format.tokens, vocabulary)
        self._lexer = lexer_for(output.format.tokens)
        self._end_tokens = vocabulary.end_tokens
        self._calls = output.format.calls if output.tools else None
        is_optional = bool(output.tools) and not (output.answer or output.call_required)
        self._token_only = is_optional and not output.format.spells_calls
        self._arguments = self._argument_rules(self._calls) if self._calls else {}

    def grammar(self) -> str:
        replies = [] if self._output.call_required else [self._content()]
        # If the prompt has begun the reply's text, calls can only follow it.
        is_begun = self._output.start == "content"
        if (calls := self._calls) and (calls.after_text or not is_begun):
            first = self._call(calls.after_text if is_begun else calls.first, self._first)
            replies.append(f"{first} {self._rest(calls)}")
        # A matcher knows one end token, and models such as Gemma end a turn with another.
        ends = [f"<[{token}]>" for token in self._end_tokens[1:]]
        return self._lark.grammar(f"{self._reasoning()} {either(replies)} {_optional(ends)}")

    def _reasoning(self) -> str:
        lark, reasoning, start = self._lark, self._format.reasoning, self._output.start
        padding = "" if self._format.content_open else lark.fixed(_NEWLINES)
        if not (reasoning and self._output.may_reason):
            return padding if start == "after_reasoning" else ""
        close = reasoning.close.strip()
        text = f"{self._text_until(self._text([self._trigger(close)]), close)} {padding}"
        if start == "reasoning":
            return text
        opened = self._fixed(_padded(reasoning.open.rstrip()))
        return _optional([f"{opened} {text}", f"{self._fixed(_padded(close))} {padding}"])

    def _content(self) -> str:
        """Matches an answer, or free text that cannot pass for reasoning or for a call."""
        lark, reply, calls = self._lark, self._format, self._calls
        opens = reply.content_open if self._output.start != "content" else ()
        opened = either(map(self._fixed, opens)) if opens else ""
        if answer := self._output.answer:
            closed = _optional(map(lark.fixed, reply.content_close))
            return f"{opened} {lark.rule(answer.rule)} {closed}"
        assert reply.calls
        follow = [pattern for pattern in reply.calls.after_text if self._lexer.trigger(pattern)]
        heads = () if opens else reply.calls.first
        starts = [self._trigger(head, name) for head in heads for name in self._arguments]
        starts += filter(None, map(self._lexer.trigger, heads))
        if reply.reasoning and self._output.start == "start" and not opens:
            starts += map(self._trigger, (reply.reasoning.open, reply.reasoning.close))
        text = self._text(map(self._trigger, [*follow, *reply.content_close]), starts)
        endings = [text, *(self._text_until(text, close) for close in reply.content_close)]
        if calls and follow:
            first = self._call(follow, lambda pattern: self._text_until(text, pattern.lstrip()))
            endings.append(f"{first} {self._rest(calls)}")
        return f"{opened} {either(endings)}"

    def _rest(self, calls: CallFormat) -> str:
        """Matches all that follows the first call."""
        lark, is_parallel = self._lark, self._output.parallel_calls and calls.between
        more = f"{self._call(calls.between, self._fixed)}*" if is_parallel else ""
        endings = list(map(self._fixed, calls.last))
        if calls.then_text is not None and not self._output.answer:
            closes = [*self._format.content_close, *(() if calls.then_text else calls.last)]
            closes = [close for close in closes if close.strip()]
            text = self._text(filter(None, map(self._lexer.trigger, [*calls.first, *closes])))
            closed = (self._text_until(text, close) for close in closes)
            endings.append(f"{lark.fixed(calls.then_text)} {either([text, *closed])}")
        return lark.rule(f"{more} {either(endings)}")

    def _call(self, patterns: Iterable[str], to_rule: Callable[[str], str]) -> str:
        tools = self._arguments.items()
        calls = (
            f"{to_rule(p.replace(NAME, name))} {rule}" for p in patterns for name, rule in tools
        )
        return self._lark.rule(either(calls))

    def _first(self, pattern: str) -> str:
        if not self._lexer.is_bare(pattern):
            is_only_start = self._output.call_required and not self._format.reasoning
            return self._fixed(pattern if is_only_start else _padded(pattern))
        if not self._output.answer:
            return self._lark.fixed(_padded(pattern))
        # It is cut as a JSON answer would be, so that the lexer does not choose between the two.
        return " ".join(map(self._lark.fixed, _JSON_LEXEME.findall(pattern)))

    def _fixed(self, pattern: str) -> str:
        """Matches as `Lark.fixed` does, but in two lexemes that meet after the pattern's trigger.

        After text the pattern is cut there too, and the lexer must not have a choice of cuts.
        """
        length = self._lark.whole_markers(pattern, len(self._lexer.trigger(pattern)))
        if not self._lexer.markers(pattern[:length]) and self._format.content_open:
            length = 0
        return f"{self._lark.fixed(pattern[:length])} {self._lark.fixed(pattern[length:])}"

    def _text(self, triggers: Iterable[str], not_starting: Iterable[str] = ()) -> str:
        """Matches free text that does not spell out one of the `triggers`.

        After a trigger's first character, such as `<`, llguidance must try every token against that
        rule, at a hundred times a mask's usual cost. So where calls are optional, a trigger that is
        a special token is left out. A call that spells it out is still parsed and verified.
        """
        has_token = self._lark.has_special_token
        spelled = [text for text in triggers if not (self._token_only and has_token(text))]
        return self._lark.text(spelled, not_starting)

    def _text_until(self, text: str, pattern: str) -> str:
        length = self._lark.whole_markers(pattern, len(self._trigger(pattern)))
        return self._lark.until(text, pattern, length, token_only=self._token_only)

    def _trigger(self, pattern: str, name: str = "") -> str:
        return self._lexer.trigger(pattern) or pattern.replace(NAME, name).rstrip()

    def _argument_rules(self, calls: CallFormat) -> dict[str, str]:
        lark, parameters = self._lark, calls.parameters
        grammar = ParameterGrammar(lark, parameters) if parameters else None

        def rule(tool: Constraint) -> str:
            param = tool.requested.param
            if tool.input:
                return custom_arguments(lark, parameters, tool.input, param)
            try:
                return grammar.arguments(tool.values) if grammar else self._json(tool, calls)
            except UnwritableKey as error:
                reason = f"this model's tool calls cannot hold a key such as {str(error)[:100]!r}"
                raise Unsupported(param, reason) from error
            except RecursionError as error:
                raise Unsupported(param, "its references nest too deeply") from error

        return {name: rule(tool) for name, tool in self._output.tools.items()}

    def _json(self, tool: Constraint, calls: CallFormat) -> str:
        """JSON keys have a fixed order: the required first, the schema's own, or the template's."""
        schema = tool.schema or {}
        listed = json.loads(tool.requested.source).get("properties") or {}
        variants = (
            [schema | {"properties": {key: schema["properties"][key] for key in listed}}]
            if listed
            else []
        )
        if calls.sorts_keys:
            variants.append(_with_sorted_keys(schema))
        others = [each for each in variants if json.dumps(each) != json.dumps(schema)]
        rules = [tool.rule, *(json_rule(each, one_of_as_any_of=True) for each in others)]
        return self._lark.rule(either(map(self._lark.rule, rules)))


def _with_sorted_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_sorted_keys(value[key]) for key in sorted(value)}
    return list(map(_with_sorted_keys, value)) if isinstance(value, list) else value


def _padded(pattern: str) -> str:
    """Models often write a newline or two before their first marker."""
    return pattern if pattern.startswith(" ") else _NEWLINES + pattern


def _optional(alternatives: Iterable[str]) -> str:
    listed = list(alternatives)
    return f"{either(listed)}?" if listed else ""

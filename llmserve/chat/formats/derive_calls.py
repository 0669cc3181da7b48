"""Reads how a model writes tool calls, from what its chat template renders."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llmserve.chat.formats.derive import body_of, endings_of
from llmserve.chat.formats.description import (
    ID,
    INDEX,
    KEY,
    LAST_KEY,
    NAME,
    CallFormat,
    NestedSyntax,
    Parameters,
    ReplyFormat,
    ValueFormat,
)
from llmserve.chat.formats.known import json_between
from llmserve.chat.formats.patterns import padding_of, squeezed, without_prefix, without_suffix
from llmserve.chat.formats.samples import (
    CALL_IDS,
    CONTENT,
    FIRST_NAME,
    SECOND_NAME,
    Arguments,
    Samples,
)

_STRING, _NUMBER, _AWKWARD = "Vv1v", 90817, "V<\"'\n\\v"
_JSON_ARGUMENTS = re.compile(rf'\{{\s*"key_[st]"\s*:\s*"{_STRING}"\s*\}}')
_EXAMPLE = re.compile(r'(\S+)\s*\{\s*"name":[^\n]*?"(arguments|parameters)":[^\n]*\}\s*(\S+)')


class Underivable(Exception):
    """Says why a template's tool calls cannot be read."""


def derive_calls(samples: Samples, text: ReplyFormat) -> ReplyFormat:
    """Adds tool calls to the format of a template's other replies, or raises `Underivable`."""
    return _Derivation(samples, text).format()


def calls_in_instructions(samples: Samples) -> CallFormat | None:
    """Reads the example in a prompt's instructions, for a template that never renders a call."""
    for found in _EXAMPLE.finditer(samples.prompt(None) or ""):
        before, after = samples.lexer.markers(found[1]), samples.lexer.markers(found[3])
        if before and after:
            return json_between(before[-1][0], after[0][0], found[2])
    return None


def calls_in_response_template(template: Mapping[str, Any]) -> CallFormat | None:
    """Reads the plainest kind of transformers' `response_template`: JSON between two markers."""
    match template.get("fields"):
        case {"tool_calls": {"open": str(opened), "close": str(closed), "content": "json"}}:
            return json_between(opened, closed)
    return None


class _Derivation:
    def __init__(self, samples: Samples, text: ReplyFormat) -> None:
        self._samples, self._text, self._lexer = samples, text, samples.lexer

    def format(self) -> ReplyFormat:
        one, two = {"key_s": _STRING}, {"key_t": _STRING}
        single = self._reply(one)
        double = self._reply(one, two) if self._samples.supports.parallel_calls else ""
        if found := _JSON_ARGUMENTS.search(single):
            first, last = single[: found.start()], single[found.end() :]
            between = _JSON_ARGUMENTS.split(double)[1:-1]
            unsorted = self._reply(two | one)
            calls = CallFormat((first,), (*between,), (last,))
            calls = replace(calls, sorts_keys=unsorted.find("key_s") < unsorted.find("key_t"))
        else:
            calls = self._with_parameters(single, double)
        if NAME not in calls.first[0]:
            raise Underivable("a rendered call does not name its tool before its arguments")
        ends = endings_of(self._samples, calls.last[0], self._samples.whole_reply("", None, one))
        with_text = self._reply(one, content=CONTENT)
        return _with_optional_ids(self._with_text(replace(calls, last=ends), single, with_text))

    def _reply(self, *calls: Arguments, content: str = "") -> str:
        """Returns a turn's body, with placeholders for the calls' names and ids."""
        text = body_of(self._samples.reply(content, None, *calls), self._text.reasoning)
        text = re.sub(f"{FIRST_NAME}|{SECOND_NAME}", NAME, text)
        text = re.sub("|".join(CALL_IDS), ID, text)
        for lexeme in reversed(self._lexer.split(text)):
            if lexeme[0] in ("0", "1", "2"):
                text = text[: lexeme.start()] + INDEX + text[lexeme.end() :]
        return text

    def _with_text(self, calls: CallFormat, alone: str, with_text: str) -> ReplyFormat:
        reply, first = self._text, calls.first[0]
        before, _, after = with_text.partition(CONTENT)
        if NAME in before and CONTENT in with_text:
            rest = without_prefix(before, without_suffix(alone, calls.last[0]) or "")
            calls = replace(calls, then_text=rest and rest.strip())
        elif NAME in after and not self._renders_text_as_reasoning():
            follows = without_suffix(after, alone.removeprefix(first))
            calls = replace(calls, after_text=(follows + padding_of(first)[1],) if follows else ())
            if before.strip() and squeezed(before) not in map(squeezed, reply.content_open):
                reply = replace(reply, content_open=(*reply.content_open, before))
        # Models write text before a call even where their templates leave that text out.
        if not (calls.after_text or reply.content_open or self._lexer.is_bare(first)):
            calls = replace(calls, after_text=calls.first)
        return replace(reply, calls=calls)

    def _renders_text_as_reasoning(self) -> bool:
        """gpt-oss's template renders the text before a call as reasoning."""
        reasoning = self._text.reasoning
        whole = self._samples.reply(CONTENT, None, {}) or ""
        return bool(reasoning and squeezed(whole).startswith(squeezed(reasoning.open) + CONTENT))

    def _with_parameters(self, single: str, double: str) -> CallFormat:
        empty, start = self._reply({}), _before(single, "key_s")
        head = self._lexer.common_prefix(start, empty)
        before_key, ending = start[len(head) :], _after(single, _STRING)
        between: tuple[str, ...] = ()
        last = ""
        if "key_t" in double:
            to_next = _required(
                without_suffix(_before(_after(double, _STRING), "key_t"), before_key)
            )
            shared = self._lexer.common_prefix(ending, to_next)
            between, last = (_required(without_prefix(to_next, shared)),), ending[len(shared) :]

        def value(value: Any, text: str, key: str, other: str, holds: Any) -> ValueFormat:
            alone, paired = self._reply({key: value}), self._reply({key: value, other: value})
            then_key = _before(_after(paired, text), other).replace(key, LAST_KEY)
            then_end = _required(without_suffix(_after(alone, text), last)).replace(key, LAST_KEY)
            return ValueFormat(holds, _before(_after(alone, key), text), then_key, then_end)

        strings = value(_STRING, _STRING, "key_s", "key_t", "strings")
        others = self._with_type_name(value(_NUMBER, str(_NUMBER), "key_m", "key_n", "others"))
        values = [strings, others]
        escapes = _AWKWARD not in self._reply({"key_s": _AWKWARD})
        if not escapes:  # Some templates put such a string in a wrapper, such as CDATA.
            values.append(value(_AWKWARD, _AWKWARD, "key_s", "key_t", "strings"))
        if replace(strings, holds="others") == others:
            values, escapes = self._undistinguished(values, escapes)
        nested = self._nested_syntax(strings, others)
        without_arguments = _required(
            without_suffix(empty[len(self._lexer.common_prefix(empty, head)) :], last)
        )
        parameters = Parameters(
            before_key, without_arguments, (*dict.fromkeys(values),), nested, escapes
        )
        return CallFormat((head,), between, (last,), parameters=parameters)

    def _undistinguished(
        self, values: list[ValueFormat], escapes: bool
    ) -> tuple[list[ValueFormat], bool]:
        """Returns the forms of a value, where a template writes strings and other values alike."""
        strings, _, *wrapped = values
        forms = [replace(strings, holds="any"), *(form for form in wrapped if form != strings)]
        if strings.then_key.startswith(('"', "'")):
            # It quotes even numbers, but what its model writes is Python.
            bare = strings.before[:-1], strings.then_key[1:], strings.then_end[1:]
            return [*forms, ValueFormat("others", *bare)], True
        if not self._lexer.trigger(strings.then_key):
            raise Underivable("nothing marks where a string argument ends")
        return forms, escapes

    def _with_type_name(self, number: ValueFormat) -> ValueFormat:
        """Some templates name each value's type before it. Any name is then accepted."""
        boolean = re.split("(?i)true", _after(self._reply({"key_b": True}), "key_b"))[0]
        words = set(re.findall(r"\w+", number.before)) - set(re.findall(r"\w+", boolean))
        if len(words) != 1:
            return number
        return replace(number, before=number.before.replace(words.pop(), ID))

    def _nested_syntax(self, strings: ValueFormat, others: ValueFormat) -> NestedSyntax:
        def written(key: str, value: Any) -> str:
            before = re.escape(others.before).replace(re.escape(ID), r"\w+")
            return re.sub(f"^{before}", "", _after(self._reply({key: value}), key))

        in_object, in_array = written("key_o", {"inner": True}), written("key_l", [{"inner": True}])
        if _starts_with_json(in_object) and _starts_with_json(in_array):
            return NestedSyntax()
        if in_object.startswith("{"):
            quote = strings.before.removeprefix(others.before)
            return NestedSyntax("quoted", quote) if len(quote) > 1 else NestedSyntax("python")
        tags = re.match(r"(.*?inner.*?)true(.*?inner\W)", in_object, re.I)
        item = tags and re.match(re.escape(tags[1]).replace("inner", r"(\w+)"), in_array)
        if not (tags and item):
            raise Underivable("its arrays and objects are in a syntax that llmserve does not know")
        opened, closed = (tag.replace("inner", KEY) for tag in tags.groups())
        return NestedSyntax("tags", open=opened, close=closed, item=item[1])


def _with_optional_ids(reply: ReplyFormat) -> ReplyFormat:
    """A template may show a call's id, which the server chose, where its model writes none."""

    def variants(patterns: tuple[str, ...]) -> tuple[str, ...]:
        with_id = rf'(?:,\s*"id":\s*"{re.escape(ID)}"|(?<=\}})\[\w+\]{re.escape(ID)})'
        return tuple(dict.fromkeys([*patterns, *(re.sub(with_id, "", text) for text in patterns)]))

    calls = reply.calls
    assert calls
    fields = {
        name: variants(getattr(calls, name)) for name in ("first", "between", "last", "after_text")
    }
    return replace(reply, calls=replace(calls, **fields))  # type: ignore[arg-type]


def _starts_with_json(text: str) -> bool:
    try:
        return isinstance(json.JSONDecoder().raw_decode(text)[0], dict | list)
    except ValueError:
        return False


def _before(text: str, word: str) -> str:
    return _required(text.partition(word)[0] if word in text else None)


def _after(text: str, word: str) -> str:
    return _required(text.partition(word)[2] if word in text else None)


def _required(text: str | None) -> str:
    if text is None:
        raise Underivable("its rendered calls follow no pattern that llmserve knows")
    return text

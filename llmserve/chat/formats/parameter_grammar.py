"""Writes the grammar of arguments that are not one JSON object, from their JSON Schema."""

import json
import os
import re
from collections.abc import Callable, Iterator

from llmserve.chat.formats.description import KEY, LAST_KEY, Parameters, ValueFormat
from llmserve.chat.formats.lark import ANYTHING, KEY_CHARACTER, Lark, either
from llmserve.constraints.grammar import json_rule, literal, regex_rule
from llmserve.constraints.subschemas import Schema
from llmserve.constraints.value_schema import ValueSchema

# A parametric rule of llguidance has this many bits to record which keys have been written.
_TRACKED_KEYS = 64
_MAX_COUNTED_ITEMS = 100
_ESCAPED_CHARACTER = r"(?s:[^\\]|\\.)"
_DATE, _TIME = "[0-9]{4}-[01][0-9]-[0-3][0-9]", r"[0-2][0-9](:[0-6][0-9]){2}(\.[0-9]+)?"
_ZONE = "([zZ]|[+-][0-2][0-9]:[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME + _ZONE,
    "date-time": f"{_DATE}[tT]{_TIME}{_ZONE}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}

_Member = Callable[[str | None, str, ValueSchema, bool], str]
"""Takes a key (None for any other), its rule, its schema and whether it is the last."""


class UnwritableKey(Exception):
    """The model's format has no way to write this key."""


class ParameterGrammar:
    def __init__(self, lark: Lark, parameters: Parameters) -> None:
        self._lark, self._parameters, self._nested = lark, parameters, parameters.nested
        self._literals: dict[int, tuple[object, str]] = {}

    def arguments(self, schema: ValueSchema) -> str:
        """Matches all that follows a call's name, up to the end of the call."""
        lark, parameters = self._lark, self._parameters

        def member(key: str | None, key_rule: str, value: ValueSchema, is_last: bool) -> str:
            rules = (self._parameter(form, key, value, is_last) for form in parameters.values)
            return f"{key_rule} {either(filter(None, rules))}"

        alternatives = []
        for branch in (branch for branch in schema.branches if branch["type"] == "object"):
            if members := self._members(schema, branch, member, self._bare_key):
                alternatives.append(f"{lark.fixed(parameters.before_key)} {members}")
            if not branch.get("required"):
                alternatives.append(lark.fixed(parameters.empty))
        return lark.rule(either(alternatives))

    def _parameter(
        self, form: ValueFormat, key: str | None, schema: ValueSchema, is_last: bool
    ) -> str | None:
        """Matches a value in one form, with the fixed text on both sides of it."""
        lark = self._lark
        closers, lengths = string_endings(lark, form, key)
        endings = [p[:length] for p, length in zip(closers, lengths, strict=True)]
        values: list[str] = []
        if form.holds != "others":
            escapes = self._parameters.escapes
            values += self._strings(schema, closers[is_last], lengths[is_last], endings, escapes)
        if form.holds != "strings" and (others := self._literal(schema, with_strings=False)):
            values.append(f"{others} {lark.fixed(closers[is_last])}")
        return f"{lark.fixed(form.before)} {either(values)}" if values else None

    def _strings(
        self, schema: ValueSchema, closer: str, length: int, endings: list[str], escapes: bool
    ) -> Iterator[str]:
        """Yields a rule for each kind of raw string that `schema` allows, with its closer."""
        lark = self._lark
        character = _ESCAPED_CHARACTER if escapes else "(?s:.)"
        for branch in (branch for branch in schema.branches if branch["type"] == "string"):
            if "enum" not in branch:
                regexes = _string_regexes(branch, character, has_escapes=escapes)
                text = lark.text(endings, (), character, regexes)
                yield lark.until(text, closer, length, lazy=True)
                continue
            texts = branch["enum"]
            if escapes:
                texts = [*texts, *(quote(t)[1:-1] for t in texts for quote in (literal, repr))]
            yield f"{lark.lexeme(either(map(literal, texts)))} {lark.fixed(closer)}"

    def _literal(self, schema: ValueSchema, *, with_strings: bool = True) -> str | None:
        """Matches a value that is written as a literal, or returns None if none is allowed."""
        branches = [b for b in schema.branches if with_strings or b["type"] != "string"]
        if not branches:
            return None
        key = 2 * id(schema.node) + with_strings
        if key not in self._literals:
            self._literals[key] = schema.node, (name := self._lark.reserve())
            self._lark.define(name, either(self._branch(schema, branch) for branch in branches))
        return self._literals[key][1]

    def _branch(self, schema: ValueSchema, branch: Schema) -> str:
        lark, kind, syntax = self._lark, branch["type"], self._nested.kind
        if kind in ("boolean", "null"):
            values = branch.get("enum", [True, False] if kind == "boolean" else [None])
            words = [literal(write(value)) for value in values for write in (json.dumps, repr)]
            return either([*words, *(['""'] if kind == "null" and syntax == "tags" else [])])
        if kind in ("integer", "number") or syntax == "json":
            definitions = schema.definitions if "$ref" in json.dumps(branch) else {}
            return lark.rule(json_rule(branch | {"$defs": definitions}))
        if kind == "string":
            return self._quoted(schema.child(branch))
        return self._array(schema, branch) if kind == "array" else self._object(schema, branch)

    def _quoted(self, schema: ValueSchema) -> str:
        lark, (branch,) = self._lark, schema.branches
        if quote := self._nested.quote:
            strings = self._strings(schema, quote, len(quote), [quote], escapes=False)
            return f"{lark.fixed(quote)} {either(strings)}"
        singles = [literal(repr(text)) for text in branch.get("enum", ())]
        single = either(singles) if singles else regex_rule(r"'(?s:[^'\\]|\\.)*'")
        return either([lark.rule(json_rule(branch)), lark.lexeme(single)])

    def _array(self, schema: ValueSchema, branch: Schema) -> str:
        nodes = [*branch.get("prefixItems", ()), branch.get("items", True)]
        items = schema.child(nodes[0] if len(nodes) == 1 else {"anyOf": nodes})
        fewest = min(branch.get("minItems", 0), _MAX_COUNTED_ITEMS)
        most = branch.get("maxItems", _MAX_COUNTED_ITEMS + 1) if items.branches else 0
        is_tagged = self._nested.kind == "tags"
        if not most:
            return '""' if is_tagged else '"[" "]"'
        tag = self._nested.item
        item = self._tagged(tag, literal(tag), items, False) if is_tagged else self._literal(items)
        bounds = f"{{{max(0, fewest - 1)},{most - 1 if most <= _MAX_COUNTED_ITEMS else ''}}}"
        rest = f"({'' if is_tagged else '/, ?/'} {item}){bounds}" if most > 1 else ""
        listed = f"({item} {rest}){'' if fewest else '?'}"
        return listed if is_tagged else f'"[" {listed} "]"'

    def _object(self, schema: ValueSchema, branch: Schema) -> str:
        def member(_: str | None, key_rule: str, value: ValueSchema, is_last: bool) -> str:
            return f"{key_rule} /: ?/ {self._literal(value)} {'' if is_last else '/, ?/'}"

        is_tagged = self._nested.kind == "tags"
        key = self._quoted_key if self._nested.kind == "python" else self._bare_key
        members = self._members(schema, branch, self._tagged if is_tagged else member, key)
        listed = f"{members}{'' if branch.get('required') else '?'}" if members else '""'
        return listed if is_tagged else f'"{{" {listed} "}}"'

    def _tagged(self, key: str | None, key_rule: str, schema: ValueSchema, _: bool) -> str:
        lark, (before, _key, after) = self._lark, self._nested.open.partition(KEY)
        closer = self._nested.close.replace(KEY, key or LAST_KEY)
        ending = os.path.commonprefix([before, closer])  # noqa: RUF071
        # It takes one more character to tell the end of an empty string from a nested member.
        values = list(self._strings(schema, closer, len(ending) + 1, [ending], escapes=False))
        if others := self._literal(schema, with_strings=False):
            values.append(f"{others} {lark.fixed(closer)}")
        return lark.rule(f"{lark.fixed(before)} {key_rule} {lark.fixed(after)} {either(values)}")

    def _members(
        self, schema: ValueSchema, branch: Schema, member: _Member, key: Callable[[str | None], str]
    ) -> str | None:
        """Matches members in any order: each at most once, and all those that are required."""
        required = dict.fromkeys(branch.get("required", ()))
        listed = {name: schema.child(node) for name, node in branch.get("properties", {}).items()}
        names = sorted((n for n in listed if listed[n].branches), key=lambda n: n not in required)
        members: list[tuple[str | None, str, ValueSchema]] = [(n, key(n), listed[n]) for n in names]
        if (others := schema.child(branch.get("additionalProperties", True))).branches:
            known = f" & ~{either(map(key, names))}" if names else ""
            members.append((None, self._lark.lexeme(key(None) + known), others))
        if not members:
            return None

        tracked = min(len(names), _TRACKED_KEYS)
        needed = sum(name in required for name in names[:tracked])
        rule, alternatives = self._lark.reserve(), []
        for bit, (name, key_rule, value) in enumerate(members):
            more, last = (
                self._lark.rule(member(name, key_rule, value, end)) for end in (False, True)
            )
            unused = [f"bit_clear({bit})"] if bit < tracked else []
            has_room = [f"bit_count_lt(_, {tracked - 1})"] if tracked == len(members) else []
            count = needed - (bit < needed)
            is_complete = [f"bit_count_ge([0:{needed}], {count})"] if count else []
            marked = f"set_bit({bit})" if bit < tracked else "_"
            alternatives.append(f"{more} {rule}::{marked}{_condition(*unused, *has_room)}")
            alternatives.append(last + _condition(*unused, *is_complete))
        self._lark.define(f"{rule}::_", " | ".join(alternatives))
        return self._lark.rule(f"{rule}::0x0")

    def _bare_key(self, key: str | None) -> str:
        if key is None:
            return regex_rule(r"[\w$@]([\w$@./ -]{0,126}[\w$@./-])?")
        if not re.fullmatch(rf"(?![/\s]){KEY_CHARACTER}{{1,128}}(?<!\s)", key):
            raise UnwritableKey(key)
        return literal(key)

    def _quoted_key(self, key: str | None) -> str:
        if key is None:
            return regex_rule(r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'""")
        return either([literal(literal(key)), literal(repr(key))])


def string_endings(lark: Lark, form: ValueFormat, key: str | None) -> tuple[list[str], list[int]]:
    """Returns the closers before a key and at a call's end, and how much of each ends a string.

    Qwen3-Coder's closers are `</parameter> <parameter=` and `</parameter> </function>`.
    A string ends at `</parameter> <pa` or `</parameter> </f`, and so it may hold neither.
    """
    closers = [p.replace(LAST_KEY, key or LAST_KEY) for p in (form.then_key, form.then_end)]
    # A string may hold its own closer. It ends only once what follows the closer has begun.
    shared = len(os.path.commonprefix(closers))  # noqa: RUF071
    lengths = [lark.whole_markers(p, _after_two_characters(p, shared)) for p in closers]
    if min(lengths) <= shared:  # One closer starts the other, and its lexeme would end first.
        lengths = [min(lengths)] * 2
    return closers, lengths


def _condition(*conditions: str) -> str:
    if len(conditions) == 2:
        return f" %if and({', '.join(conditions)})"
    return f" %if {conditions[0]}" if conditions else ""


def _after_two_characters(pattern: str, start: int) -> int:
    """Returns the offset after the next two visible characters, or after as many as there are."""
    found = re.compile(r"(?:\s*\S){0,2}").match(pattern, start)
    return len(pattern[: found.end() if found else start].rstrip())


def _string_regexes(branch: Schema, character: str, *, has_escapes: bool) -> list[str]:
    """Returns what a raw string must match. Whatever this leaves out is verified afterwards."""
    regexes = [_FORMATS[branch["format"]]] if branch.get("format") in _FORMATS else []
    if "minLength" in branch or ("maxLength" in branch and not has_escapes):
        most = "" if has_escapes else int(branch["maxLength"]) if "maxLength" in branch else ""
        regexes.append(f"{character}{{{int(branch.get('minLength', 0))},{most}}}")
    if (pattern := branch.get("pattern")) and not has_escapes:
        body = pattern.removeprefix("^").removesuffix("$")
        outline = re.sub(r"\\.|\[(?:\\.|[^]])*\]", "x", pattern)[pattern[0] == "^" :]
        is_anchored, outline = outline.endswith("$"), outline.removesuffix("$")
        while (flat := re.sub(r"\([^()^$]*\)", "x", outline)) != outline:
            outline = flat
        if not re.search("[|^$]", outline):  # Otherwise an anchor applies to only a part of it.
            start, end = "" if pattern[0] == "^" else ANYTHING, "" if is_anchored else ANYTHING
            regexes.append(f"{start}(?:{body if is_anchored else pattern.removeprefix('^')}){end}")
    return regexes

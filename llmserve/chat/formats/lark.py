"""Builds a Lark grammar out of a `ReplyFormat`'s patterns.

llguidance's lexer is greedy and never backtracks, and a special token always ends a lexeme. So free
text and the pattern that ends it form one lexeme, as does all the text between two special tokens.
"""

import re
from collections.abc import Iterable, Mapping

from llmserve.chat.formats.description import ID, INDEX, LAST_KEY, NOT_IN_KEY
from llmserve.chat.formats.patterns import PLACEHOLDER
from llmserve.constraints.grammar import NO_FORCING, Tokens, literal, regex_rule

ANYTHING = "(?s:.*)"
KEY_CHARACTER = f"[^{NOT_IN_KEY}]"

_PLACEHOLDERS = {ID: "[A-Za-z0-9_-]{1,32}", INDEX: "[0-9]{1,4}", LAST_KEY: KEY_CHARACTER + "+"}


class Lark:
    def __init__(self, tokens: Iterable[str], vocabulary: Tokens) -> None:
        ids = {text: vocabulary.added_token(text) for text in sorted(tokens, key=len, reverse=True)}
        is_special = vocabulary.llguidance_tokenizer.is_special_token
        self._special = {text: at for text, at in ids.items() if at is not None and is_special(at)}
        self._splitter = re.compile(f"({'|'.join(map(re.escape, self._special)) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}
        self._bodies: dict[str, str] = {}

    def grammar(self, start: str) -> str:
        lines = (f"{name}: {body}" for name, body in self._bodies.items())
        return "\n".join([f"start: {start}", *lines]) + NO_FORCING

    def reserve(self, prefix: str = "rule") -> str:
        """Returns the name of a rule that `define` fills in later, so that it can be recursive."""
        self._names[prefix, str(len(self._names))] = name = f"{prefix}_{len(self._names)}"
        return name

    def define(self, name: str, body: str) -> None:
        self._bodies[name] = body

    def include(self, bodies: Mapping[str, str]) -> None:
        """Adds rules and terminals that have names of their own."""
        self._bodies |= bodies

    def rule(self, body: str, prefix: str = "rule", attribute: str = "") -> str:
        if (key := (prefix + attribute, body)) not in self._names:
            self._names[key] = f"{prefix}_{len(self._names)}"
            self.define(self._names[key] + attribute, body)
        return self._names[key]

    def lexeme(self, body: str) -> str:
        return self.rule(body, "LEXEME")

    def fixed(self, pattern: str) -> str:
        """Matches a pattern. A marker may be its token, or the text that a prompt has shown."""
        parts = [
            f"(<[{self._special[part]}]> | {literal(part)})"
            if part in self._special
            else regex_rule(as_regex(part))
            for part in self._splitter.split(pattern)
            if part
        ]
        return " ".join(parts) or '""'

    def text(
        self,
        without: Iterable[str] = (),
        not_starting: Iterable[str] = (),
        character: str = "(?s:.)",
        matching: Iterable[str] = (),
    ) -> str:
        """Matches free text that neither holds nor starts with these patterns. It may be empty."""
        banned = [f"{character}*{as_regex(p.strip(), is_loose=True)}" for p in without]
        banned += [rf"\s*{as_regex(pattern.strip())}" for pattern in not_starting]
        regexes = " & ".join(map(regex_rule, [f"{character}*", *matching]))
        bans = (f" & ~{regex_rule(start + ANYTHING)}" for start in dict.fromkeys(banned))
        return self.lexeme(regexes + "".join(bans))

    def until(
        self, text: str, pattern: str, length: int, *, lazy: bool = False, token_only: bool = False
    ) -> str:
        """Matches `text` and then a pattern, whose first `length` characters `text` cannot hold.

        With `token_only`, a special token among them cannot be spelled out with other tokens.
        """
        head, rest = pattern[:length], self.fixed(pattern[length:])
        before, *marked = self._splitter.split(head, 1)
        ways = []
        if marked:
            start = self.lexeme(f"{text} {regex_rule(as_regex(before))}") if before else text
            ways.append(f"{start} <[{self._special[marked[0]]}]> {self.fixed(marked[1])}")
        if not (marked and token_only):
            as_text = self.lexeme(f"{text} {regex_rule(as_regex(head, is_loose=True))}")
            # The end of `head` may look like its start, which would keep the lexeme going.
            ways.append(self.rule(as_text, attribute="[lazy]") if lazy else as_text)
        # Every tool's call shares this rule, so the mask's cost does not grow with their number.
        return f"{self.rule(either(ways))} {rest}"

    def has_special_token(self, pattern: str) -> bool:
        return bool(self._splitter.search(pattern))

    def whole_markers(self, pattern: str, length: int) -> int:
        """Returns `length`, moved so that it cuts neither a special token nor a placeholder."""
        for found in (*self._splitter.finditer(pattern), *PLACEHOLDER.finditer(pattern)):
            length = found.end() if found.start() < length < found.end() else length
        return length


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(alternatives))})"


def as_regex(pattern: str, *, is_loose: bool = False) -> str:
    """Whitespace is optional, except between words, and is no longer than the template's.

    A pattern that ends free text `is_loose`: as in the parser, any spacing may follow a tag.
    Otherwise a closer with other spacing would count as more text.
    """
    if is_loose:
        return r"\s{0,32}".join(map(as_regex, re.split(r"(?<=>)(?:\s+(?=\S)|(?=<))", pattern)))

    def translate(found: re.Match[str]) -> str:
        if found["words"]:
            return " "
        if space := found["space"]:
            kinds = "".join(sorted(set(space))).encode("unicode_escape").decode()
            return f"[{kinds}]{{0,{len(space)}}}"
        return _PLACEHOLDERS.get(found[0]) or re.escape(found[0])

    return re.sub(r"(?P<words>(?<=\w) (?=\w))|(?P<space>\s+)|\$\{\w+\}|\S", translate, pattern)

"""Compares and cuts the patterns of a `ReplyFormat`, ignoring their whitespace."""

import re
from collections.abc import Collection
from functools import lru_cache

PLACEHOLDER = re.compile(r"(\$\{\w+\})")
_TAG = r"<[^<>\s$]+>|\[/?[A-Z_]+\]"


class Lexer:
    """Splits text into placeholders, markers, words and punctuation.

    A marker is one of the tokenizer's added `tokens`, or looks like one: `<tag>` or `[TAG]`.
    """

    def __init__(self, tokens: Collection[str]) -> None:
        markers = "|".join([*map(re.escape, sorted(tokens, key=len, reverse=True)), _TAG])
        self._lexeme = re.compile(rf"\$\{{\w+\}}|(?P<marker>{markers})|\w+|\S")

    def split(self, text: str) -> list[re.Match[str]]:
        return list(self._lexeme.finditer(text))

    def markers(self, text: str) -> list[re.Match[str]]:
        return [lexeme for lexeme in self.split(text) if lexeme["marker"]]

    def common_prefix(self, text: str, *others: str) -> str:
        """Returns the start of `text` that all the others share, up to its last shared lexeme."""
        end = 0
        for first, *rest in zip(*map(self.split, (text, *others)), strict=False):
            if any(lexeme[0] != first[0] for lexeme in rest):
                break
            end = first.end()
        return re.sub(r"\s*</?$", "", text[:end])  # The start of a tag belongs with its name.

    def trigger(self, pattern: str) -> str:
        """Returns the start of a pattern that ordinary text would never hold, or else ''.

        A call with no trigger, such as Llama 3's bare JSON, is known only by its tool's name.
        """
        end = 0
        for lexeme in self.split(pattern):
            is_new_line = end and "\n" in pattern[end : lexeme.start()]
            if is_new_line or lexeme[0] == "{" or PLACEHOLDER.match(lexeme[0]):
                break
            end = lexeme.end()
            if lexeme["marker"]:
                return pattern[:end]
        return pattern[:end].rstrip("[ ") if re.search(r"\w", pattern[:end]) else ""

    def is_bare(self, pattern: str) -> bool:
        return not (self.trigger(pattern) or self.markers(pattern))


@lru_cache(64)
def lexer_for(tokens: frozenset[str]) -> Lexer:
    return Lexer(tokens)


def without_prefix(text: str, prefix: str) -> str | None:
    """Returns the rest of `text`, with the whitespace before it, if `text` starts with `prefix`."""
    found = re.match("".join(rf"\s*{re.escape(char)}" for char in squeezed(prefix)), text)
    return text[found.end() :] if found else None


def without_suffix(text: str, suffix: str) -> str | None:
    """Returns the start of `text`, with no whitespace after it, if `text` ends with `suffix`."""
    rest = without_prefix(text[::-1], suffix[::-1])
    return None if rest is None else rest[::-1].rstrip()


def squeezed(text: str) -> str:
    return "".join(text.split())


def padding_of(pattern: str) -> tuple[str, str]:
    """Returns the whitespace at a pattern's start, and that at its end."""
    return pattern[: len(pattern) - len(pattern.lstrip())], pattern[len(pattern.rstrip()) :]

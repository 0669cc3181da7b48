"""Rewrites a regular expression so that it matches the same texts inside a JSON string."""

import json
import re
from functools import lru_cache

import regex

from llmserve.constraints.grammar import matcher_for
from llmserve.tokenization.added_tokens import AddedTokens

ESCAPED_CHARACTER = r'["\\\x00-\x1f]'
BYTES = AddedTokens(0, (), (), frozenset())
"""This vocabulary has only a token for each byte."""

_PLAIN_CHARACTER = r'[^"\\\x00-\x1f]'
_ESCAPED = '"\\' + "".join(map(chr, range(32)))
# These are the parts of a pattern in the syntax of Rust's `regex` crate.
_PART = regex.compile(
    r"""
      \(\?(?P<on>[a-zA-Z]*)(?:-(?P<off>[a-zA-Z]*))?[:)] | \(\?P?<[^>]*> | \{[^}]*\} | \\[Az]
    | [()|*+?^$]
    | (?P<character>
        (?P<set>\[\^?\]?(?:\\.|(?&set)|[^][\\])*+\])
        | \\[pPxuU]\{[^}]*\} | \\(?:[pP].|x.{2}|u.{4}|U.{8}|.) | .
    )
    """,
    regex.VERBOSE | regex.DOTALL,
)


def escaped_regex(pattern: str) -> str:
    """Each character has one spelling, that of `json.dumps` without `ensure_ascii`."""
    parts = []
    dot_is_any = [False]  # This holds the flag `s` of each group that is open.
    for found in _PART.finditer(pattern):
        part, on, off = found[0], found["on"] or "", found["off"] or ""
        if unknown := set(on) - set("imsuU") or set(off) - set("imsU"):
            raise ValueError(f"a regular expression cannot change the flag {min(unknown)!r}")
        if found["character"]:
            any_character = r"[\s\S]" if dot_is_any[-1] else r"[^\n]"
            part = _escaped_character(any_character if part == "." else part)
        elif part == ")":
            dot_is_any.pop()
        elif part.startswith("("):
            outer = dot_is_any.pop() if part.endswith(")") else dot_is_any[-1]
            dot_is_any.append("s" in on or (outer and "s" not in off))
        parts.append(part)
    return "".join(parts)


@lru_cache(1024)
def _escaped_character(pattern: str) -> str:
    """Rewrites a pattern that matches one character. llguidance itself says which ones."""
    if len(pattern) == 1 and pattern not in _ESCAPED:
        return pattern
    matcher = matcher_for(f"start: /{pattern}/", BYTES)
    tokens = BYTES.llguidance_tokenizer.greedy_tokenize(_ESCAPED)
    held = [
        c for c, token in zip(_ESCAPED, tokens, strict=True) if matcher.validate_tokens([token])
    ]
    if not held:
        return pattern
    escapes = "|".join(re.escape(json.dumps(character)[2:-1]) for character in held)
    return rf"(?:[{pattern}&&{_PLAIN_CHARACTER}]|(?-i:\\(?:{escapes})))"

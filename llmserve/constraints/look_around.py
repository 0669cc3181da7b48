"""Widens a regular expression into one that a grammar can enforce."""

import re

_TOKEN = re.compile(r"\\k<\w+>|\\[1-9]\d*|\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
_LOOK_AROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_BACK_REFERENCE = re.compile(r"\\[k1-9]")
_QUANTIFIERS = ("*", "+", "?", "{")
_ANY_CHARACTER = r"[\s\S]"


def without_look_around(pattern: str) -> str:
    """Returns a pattern that matches all that `pattern` does, and perhaps more.

    Look-arounds and word boundaries are left out, and a back-reference matches any text.
    """
    kept: list[str] = []
    depth = 0  # This counts the open groups from the outermost look-around inwards.
    follows_assertion = False
    for token in _TOKEN.findall(pattern):
        if depth or token in (*_LOOK_AROUNDS, r"\b", r"\B"):
            depth += token.startswith("(") - (token == ")")
            follows_assertion = True
            continue
        if follows_assertion and token in _QUANTIFIERS:
            kept.append("(?:)")  # Otherwise it would repeat what came before the assertion.
        follows_assertion = False
        if _BACK_REFERENCE.match(token):
            kept.append(f"(?:{_ANY_CHARACTER}*)")
        else:
            kept.append(_ANY_CHARACTER if token == "[^]" else token)
    return "".join(kept)

"""Carries a custom tool's input, which is any text, as the only argument of a function."""

import json
import re

import msgspec

INPUT = "input"
PARAMETERS = json.dumps(
    {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}
)

_OPENING = re.compile(rf'\s{{0,64}}\{{\s{{0,64}}"{INPUT}"\s{{0,64}}:\s{{0,64}}"')
_ARGUMENTS = re.compile(rf'{_OPENING.pattern}((?:[^"\\]++|\\.)*+)"\s*\}}\s*')
# The first half of a surrogate pair waits for the second.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]++|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u\w{4}\\u\w{4})*+', re.ASCII
)
_LONGEST_ESCAPE = len(r"\ud83e\udd9c")
_MAX_OPENING = 512


def as_arguments(text: str) -> str:
    return json.dumps({INPUT: text}, ensure_ascii=False)


def input_of(arguments: str) -> str | None:
    """Returns the input in a call's arguments, or None if they hold anything else."""
    found = _ARGUMENTS.fullmatch(arguments)
    return _unescaped(found[1]) if found else None


class InputReader:
    """Turns a call's arguments into its input as they arrive, however they are cut.

    It stops at whatever is not an input. Verification then rejects the call.
    """

    def __init__(self) -> None:
        self._held = ""
        self._has_begun = self._has_ended = False

    def feed(self, arguments: str) -> str:
        if self._has_ended:
            return ""
        held, start = self._held + arguments, 0
        if not self._has_begun:
            if not (opening := _OPENING.match(held)):
                self._held, self._has_ended = held, len(held) > _MAX_OPENING
                return ""
            self._has_begun, start = True, opening.end()
        whole = _WHOLE_CHARACTERS.match(held, start)
        assert whole
        text, self._held = _unescaped(whole[0]), held[whole.end() :]
        self._has_ended = text is None or len(self._held) >= _LONGEST_ESCAPE
        return text or ""


def _unescaped(content: str) -> str | None:
    try:
        return msgspec.json.decode(f'"{content}"', type=str)
    except msgspec.DecodeError:
        return None

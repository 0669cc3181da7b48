"""Mends JSON that holds half of a surrogate pair, as JavaScript writes when it cuts an emoji."""

import re

_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_RAW_HIGH, _RAW_LOW = rb"\xed[\xa0-\xaf][\x80-\xbf]", rb"\xed[\xb0-\xbf][\x80-\xbf]"
_WINDOW_BYTES = 2**18
_PAIR_BYTES = 12


def _halves(high: bytes, low: bytes) -> re.Pattern[bytes]:
    return re.compile(b"%b(?!%b)|%b(?<!%b%b)" % (high, low, low, high, low))


_REPLACEMENTS = (
    (_halves(_HIGH, _LOW), rb"\ufffd"),
    (_halves(_RAW_HIGH, _RAW_LOW), "\ufffd".encode()),
)


def without_lone_surrogates(document: bytes) -> bytes:
    """Returns the JSON with U+FFFD, which takes as many bytes, in place of each half character."""
    mended = bytearray(document)
    masked = document.replace(b"\\\\", b"__")  # An escaped backslash starts no escape.
    for pattern, replacement in _REPLACEMENTS:
        # A search holds the GIL, so a large document is searched a window at a time.
        for start in range(0, len(masked), _WINDOW_BYTES):
            end = start + _WINDOW_BYTES
            for half in pattern.finditer(masked, start, end + _PAIR_BYTES):
                if half.start() < end:
                    mended[half.start() : half.end()] = replacement
    return bytes(mended)

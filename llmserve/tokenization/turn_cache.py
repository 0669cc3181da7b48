"""Caches the token ids of a conversation's turns, so that only new turns are encoded.

A tokenizer splits text at its added tokens before it does anything else. So the text from one such
token up to the next has the same ids wherever it appears.
"""

import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Sequence

from tokenizers import AddedToken

_MAX_BYTES = 32 * 2**20
_BYTES_PER_ENTRY = 300


class TurnCache:
    def __init__(self, added: Collection[AddedToken], template: str) -> None:
        separators = "|".join(map(re.escape, _safe_separators(added, template)))
        self._separators = re.compile(separators or "(?!)")
        self._cache: OrderedDict[str, array[int]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def encode(
        self, text: str, encode_all: Callable[[list[str]], Sequence[Sequence[int]]]
    ) -> list[int]:
        starts = [0, *(match.start() for match in self._separators.finditer(text, 1))]
        turns = [text[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
        with self._lock:
            found = {turn: self._cache[turn] for turn in turns if turn in self._cache}
        if new := list(set(turns) - found.keys()):
            found |= zip(new, (array("I", ids) for ids in encode_all(new)), strict=True)
        self._store(found.items())
        tokens = array("I")
        for turn in turns:
            tokens += found[turn]
        return tokens.tolist()

    def _store(self, turns: Iterable[tuple[str, "array[int]"]]) -> None:
        with self._lock:
            for turn, ids in turns:
                if turn not in self._cache:
                    self._cache[turn] = ids
                    self._bytes += _size(turn, ids)
                self._cache.move_to_end(turn)
            while self._bytes > _MAX_BYTES:
                self._bytes -= _size(*self._cache.popitem(last=False))


def _safe_separators(added: Collection[AddedToken], template: str) -> list[str]:
    """Returns the template's added tokens that match after any text, and consume none of it."""

    def can_hide(other: str, text: str) -> bool:
        starts = [at for at, char in enumerate(other) if at and char == text[0]]
        return any(other.startswith(text, at) or text.startswith(other[at:]) for at in starts)

    return [
        token.content
        for token in added
        if token.content in template
        and not (
            token.lstrip or token.single_word or token.normalized or token.content[0].isspace()
        )
        and not any(
            can_hide(other.content, token.content)
            or (other is not token and other.content.startswith(token.content))
            for other in added
        )
    ]


def _size(turn: str, ids: "array[int]") -> int:
    return _BYTES_PER_ENTRY + len(turn) * (1 if turn.isascii() else 4) + len(ids) * ids.itemsize

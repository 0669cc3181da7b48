"""Which replica is likeliest to have a prompt's start in its KV cache. No I/O."""

import hashlib
import itertools
import zlib
from array import array
from collections import OrderedDict
from collections.abc import Collection, Sequence

_BLOCK_TOKENS = 32
# About the KV cache of a large GPU.
_MOST_BLOCKS = 2**20 // _BLOCK_TOKENS
_OPENING_TOKENS = 256
_LONGEST_OPENING = 16_384


def prefixes_of(prompt: list[int], adapter: str | None) -> list[int]:
    """A checksum of its first block, of its first two, and so on."""
    tokens, checksum, checksums = array("I", prompt), zlib.crc32((adapter or "").encode()), []
    for end in range(_BLOCK_TOKENS, len(tokens) + 1, _BLOCK_TOKENS):
        checksums.append(checksum := zlib.crc32(tokens[end - _BLOCK_TOKENS : end], checksum))
    return checksums


class SentPrefixes:
    """What one replica was sent lately. Only a hint: nothing is wrong if it is lost."""

    def __init__(self) -> None:
        self._known: OrderedDict[int, None] = OrderedDict()

    def depth(self, prefixes: Sequence[int]) -> int:
        return sum(1 for _ in itertools.takewhile(self._known.__contains__, prefixes))

    def add(self, prefixes: Sequence[int]) -> None:
        for prefix in reversed(prefixes):  # So that a prompt's end is forgotten before its start.
            self._known[prefix] = None
            self._known.move_to_end(prefix)
        while len(self._known) > _MOST_BLOCKS:
            self._known.popitem(last=False)


def opening_of(prompt: list[int], end_tokens: Collection[int]) -> bytes:
    """What every turn of a conversation starts with: its first two messages."""
    ends = (at for at, token in enumerate(prompt[:_LONGEST_OPENING]) if token in end_tokens)
    length = next(itertools.islice(ends, 1, None), _OPENING_TOKENS)
    return array("I", prompt[:length]).tobytes()


def attraction(opening: bytes, replica: str) -> bytes:
    """Rendezvous hashing, by which frontends that know nothing of each other choose alike."""
    return hashlib.blake2b(replica.encode() + opening, digest_size=8).digest()

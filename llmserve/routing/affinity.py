"""Estimates which replica has the start of a prompt in its KV cache. It does no I/O."""

import hashlib
import itertools
import zlib
from array import array
from collections import OrderedDict
from collections.abc import Collection, Sequence

_BLOCK_TOKENS = 32
# This is about the KV cache of a large GPU.
_MAX_BLOCKS = 2**20 // _BLOCK_TOKENS
_DEFAULT_KEY_TOKENS, _MAX_KEY_TOKENS = 256, 16_384


def prefix_hashes(prompt: list[int], adapter: str | None) -> list[int]:
    """Returns a hash of the prompt's first block, one of its first two blocks, and so on."""
    tokens, checksum, checksums = array("I", prompt), zlib.crc32((adapter or "").encode()), []
    for end in range(_BLOCK_TOKENS, len(tokens) + 1, _BLOCK_TOKENS):
        checksums.append(checksum := zlib.crc32(tokens[end - _BLOCK_TOKENS : end], checksum))
    return checksums


class RecentPrefixes:
    """Remembers the prefixes that one replica was sent lately. They are only a hint."""

    def __init__(self) -> None:
        self._known: OrderedDict[int, None] = OrderedDict()

    def matching_blocks(self, hashes: Sequence[int]) -> int:
        return sum(1 for _ in itertools.takewhile(self._known.__contains__, hashes))

    def add(self, hashes: Sequence[int]) -> None:
        for prefix in reversed(hashes):  # A prompt's end is evicted before its start.
            self._known[prefix] = None
            self._known.move_to_end(prefix)
        while len(self._known) > _MAX_BLOCKS:
            self._known.popitem(last=False)


def conversation_key(prompt: list[int], end_tokens: Collection[int]) -> bytes:
    """Returns a prompt's first two messages, which every turn of its conversation starts with."""
    ends = (at for at, token in enumerate(prompt[:_MAX_KEY_TOKENS]) if token in end_tokens)
    length = next(itertools.islice(ends, 1, None), _DEFAULT_KEY_TOKENS)
    return array("I", prompt[:length]).tobytes()


def rendezvous_weight(key: bytes, replica: str) -> bytes:
    """Scores a replica for rendezvous hashing, so that all frontends rank replicas alike."""
    return hashlib.blake2b(replica.encode() + key, digest_size=8).digest()

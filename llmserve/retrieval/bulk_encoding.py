"""Encodes a million short texts, many times faster than the tokenizer would.

If no token contains a pair of bytes, every encoding has a boundary between them. Splitting semantic
IDs at such pairs leaves a few hundred distinct pieces, which are encoded once each. Some tokenizers
give other ids for a piece alone, so the method is checked on a sample first.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from llmserve.tokenization.vocabulary import Vocabulary

END = -1

_BATCH_SIZE = 20_000
_SAMPLE_SIZE = 2000
_CUT, _NEWLINE = 0, ord("\n")

Tokens = NDArray[np.int32]


def encode_many(vocabulary: Vocabulary, texts: Sequence[str]) -> Tokens:
    """Returns each text's tokens followed by `END`. Texts must be printable and not empty."""

    def whole(batch: Sequence[str]) -> Tokens:
        encoded = ([*tokens, END] for tokens in vocabulary.encode_batch(list(batch)))
        return np.fromiter(itertools.chain.from_iterable(encoded), np.int32)

    if len(texts) <= _SAMPLE_SIZE:
        return whole(texts)
    by_pieces, sample = _by_pieces(vocabulary), texts[:: len(texts) // _SAMPLE_SIZE]
    encode = by_pieces if np.array_equal(by_pieces(sample), whole(sample)) else whole
    batches = (texts[start : start + _BATCH_SIZE] for start in range(0, len(texts), _BATCH_SIZE))
    return np.concatenate(list(map(encode, batches)))


def _by_pieces(vocabulary: Vocabulary) -> Callable[[Sequence[str]], Tokens]:
    joined = np.frombuffer(b"\0".join(map(vocabulary.piece, range(vocabulary.size))), np.uint8)
    is_cut = np.ones((256, 256), bool)
    is_cut[joined[:-1], joined[1:]] = False
    is_cut[:, 0x80:0xC0] = False  # These bytes continue a UTF-8 character.
    is_cut[:, _NEWLINE] = is_cut[_NEWLINE, :] = True

    def encode(texts: Sequence[str]) -> Tokens:
        text = np.frombuffer(("\n".join(texts) + "\n").encode(), np.uint8)
        cuts = np.flatnonzero(is_cut[text[:-1], text[1:]]) + 1
        pieces = np.insert(text, cuts, _CUT).tobytes().split(bytes([_CUT]))
        distinct = list(set(pieces))
        encoded = vocabulary.encode_batch([piece.decode() for piece in distinct])
        known = {
            piece: np.array(ids, np.int32).tobytes()
            for piece, ids in zip(distinct, encoded, strict=True)
        }
        known[b"\n"] = np.int32(END).tobytes()
        return np.frombuffer(b"".join(map(known.__getitem__, pieces)), np.int32)

    return encode

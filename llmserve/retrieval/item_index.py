"""Indexes a catalogue as a trie of tokens in flat arrays, with a root for each partition."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmserve.retrieval.bulk_encoding import END, encode_many
from llmserve.tokenization.vocabulary import Vocabulary


class Item(NamedTuple):
    item_id: str
    semantic_id: str


class _Level(NamedTuple):
    """Holds the trie's nodes at one depth, ordered by parent and then by token."""

    tokens: NDArray[np.int32]
    first_child: NDArray[np.int32]
    """Gives, for each node of the level above, the index of its first child in this level."""
    rows: NDArray[np.int32]
    """Lists the catalogue rows whose IDs end at this level, ordered by node."""
    first_row: NDArray[np.int32]


class ItemIndex:
    def __init__(
        self,
        vocabulary: Vocabulary,
        semantic_ids: Sequence[str],
        item_ids: Sequence[str],
        partitions: Sequence[str],
    ) -> None:
        """Raises `ValueError` for an ID that the model could never finish."""
        self._semantic_ids, self._item_ids = semantic_ids, item_ids
        self._roots = {name: root for root, name in enumerate(dict.fromkeys(partitions))}
        self._levels: list[_Level] = []
        if not vocabulary.end_tokens:
            raise ValueError("the model has no end token to finish an ID with")
        self._end = vocabulary.end_tokens[0]
        try:
            tokens = encode_many(vocabulary, semantic_ids)
        except Exception as error:  # tokenizers has no exception class of its own.
            raise ValueError(f"the model cannot encode every semantic_id: {error}") from error
        ends = np.flatnonzero(tokens == END)
        starts = np.concatenate([[0], ends[:-1] + 1])
        banned = [t for t in (*vocabulary.end_tokens, vocabulary.unknown) if t is not None]
        with_banned = np.searchsorted(ends, np.flatnonzero(np.isin(tokens, banned)))
        if invalid := [*with_banned[:1], *np.flatnonzero(starts == ends)[:1]]:
            raise ValueError(f"the model cannot encode the ID {semantic_ids[invalid[0]]!r}")
        tokens[ends] = self._end

        # Each pass builds one level. Rows with the same parent and next token share a child.
        rows, parent_count, base = np.arange(len(ends)), len(self._roots), int(tokens.max()) + 1
        parents = np.fromiter(map(self._roots.__getitem__, partitions), np.int64, len(rows))
        while len(rows):
            step = tokens[starts[rows] + len(self._levels)]
            keys, nodes = np.unique(parents * base + step, return_inverse=True)
            ended = step == self._end
            self._levels.append(
                _Level(
                    (keys % base).astype(np.int32),
                    _offsets(keys // base, parent_count),
                    rows[ended][np.argsort(nodes[ended], kind="stable")].astype(np.int32),
                    _offsets(nodes[ended], len(keys)),
                )
            )
            rows, parents, parent_count = rows[~ended], nodes[~ended], len(keys)

        is_used = np.zeros(base, bool)
        is_used[tokens], is_used[self._end] = True, False
        self.vocabulary = vocabulary.without_escaping(np.flatnonzero(is_used).tolist())
        """This encodes a prompt in which the special tokens of semantic IDs stay tokens."""

    def __len__(self) -> int:
        return len(self._item_ids)

    def __contains__(self, partition: str) -> bool:
        """A catalogue without partitions has one, named by the empty string."""
        return partition in self._roots

    @property
    def max_tokens(self) -> int:
        """Returns the number of tokens in the longest ID, including its end token."""
        return len(self._levels)

    def next_tokens(self, partition: str, tokens: Sequence[int]) -> list[int]:
        if len(tokens) >= self.max_tokens or (node := self._find(partition, tokens)) is None:
            return []
        level = self._levels[len(tokens)]
        return list(level.tokens[level.first_child[node] : level.first_child[node + 1]].tolist())

    def items(self, partition: str, tokens: Sequence[int]) -> list[Item]:
        """Returns the items whose ID is `tokens`, which must not include the end token."""
        if (node := self._find(partition, [*tokens, self._end])) is None:
            return []
        level = self._levels[len(tokens)]
        rows = level.rows[level.first_row[node] : level.first_row[node + 1]].tolist()
        return [Item(self._item_ids[row], self._semantic_ids[row]) for row in rows]

    def _find(self, partition: str, tokens: Sequence[int]) -> int | None:
        if len(tokens) > self.max_tokens:
            return None
        node = self._roots[partition]
        for token, level in zip(tokens, self._levels, strict=False):
            first, last = level.first_child[node : node + 2].tolist()
            node = first + int(level.tokens[first:last].searchsorted(token))
            if node == last or level.tokens[node] != token:
                return None
        return node


def _offsets(owners: NDArray[np.int64], count: int) -> NDArray[np.int32]:
    return np.concatenate([[0], np.bincount(owners, minlength=count).cumsum()]).astype(np.int32)

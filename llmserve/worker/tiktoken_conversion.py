"""Converts a tiktoken encoding to a tokenizer of Hugging Face's `tokenizers` library.

transformers has converters too, but they take files and differ between the releases that engines
pin. This one takes the encoding that the engine has already loaded, with its own split pattern.
"""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

# A byte-level vocabulary writes each unprintable byte as a character from U+0100 on.
_UNPRINTABLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_BYTE_LEVEL = {byte: 0x100 + index for index, byte in enumerate(_UNPRINTABLE)}


def find_encoding(tokenizer: Any) -> Any:
    """Returns the `tiktoken.Encoding` that a tokenizer holds under any name, or None."""
    held = vars(tokenizer).values()
    return next((value for value in held if hasattr(value, "_mergeable_ranks")), None)


def convert(encoding: Any, added: Mapping[int, AddedToken], first_id: int = 0) -> Tokenizer:
    """Returns a tokenizer with the `added` tokens, in which rank 0 has the id `first_id`."""
    ranks = {
        token.decode("latin-1").translate(_BYTE_LEVEL): rank
        for token, rank in encoding._mergeable_ranks.items()
    }
    vocabulary = {token: first_id + rank for token, rank in ranks.items()}
    # An added token keeps its id only if the vocabulary has it too.
    vocabulary |= {token.content: token_id for token_id, token in added.items()}
    # tiktoken takes a whole word that is a token as it is, even if no merges lead to it.
    tokenizer = Tokenizer(models.BPE(vocabulary, _merges(ranks), ignore_merges=True))
    split = pre_tokenizers.Split(Regex(encoding._pat_str), behavior="isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(list(added.values()))
    return tokenizer


def _merges(ranks: Mapping[str, int]) -> list[tuple[str, str]]:
    """Lists each pair of tokens that joins to a third. tiktoken joins the lowest rank first."""
    halves = ((token[:cut], token[cut:]) for token in ranks for cut in range(1, len(token)))
    pairs = [(left, right) for left, right in halves if left in ranks and right in ranks]
    return sorted(pairs, key=lambda pair: (ranks[pair[0] + pair[1]], ranks[pair[0]]))

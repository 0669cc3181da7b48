"""Stands in for the tokenizer that Kimi's checkpoints bring as remote code.

Like theirs, it is a slow tokenizer around `tiktoken.model`, and reserves ids after the ranks.
"""

import base64
from pathlib import Path

import tiktoken
from transformers import PreTrainedTokenizer

RESERVED = 16
# Han is set apart with an intersection of classes, which not every regex engine reads.
PATTERN = (
    r"\p{Han}+|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}&&[^\p{Han}]]+(?i:'s|'t)?|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class TikTokenTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}  # noqa: RUF012

    def __init__(self, vocab_file, added_tokens_decoder, **settings):
        rows = map(str.split, Path(vocab_file).read_text().splitlines())
        ranks = {base64.b64decode(token): int(rank) for token, rank in rows}
        ids = range(len(ranks), len(ranks) + RESERVED)
        special = {str(added_tokens_decoder.get(i, f"<|reserved_{i}|>")): i for i in ids}
        self.model = tiktoken.Encoding(
            "standin", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special
        )
        self._ids = {token.decode("latin-1"): rank for token, rank in ranks.items()} | special
        super().__init__(added_tokens_decoder=added_tokens_decoder, **settings)

    @property
    def vocab_size(self):
        return self.model.n_vocab

    def get_vocab(self):
        return self._ids

    def _tokenize(self, text):
        return list(map(self._convert_id_to_token, self.model.encode(text, allowed_special="all")))

    def _convert_token_to_id(self, token):
        return self._ids[token]

    def _convert_id_to_token(self, index):
        return self.model.decode_single_token_bytes(index).decode("latin-1")

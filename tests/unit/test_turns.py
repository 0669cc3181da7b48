"""The turn cache gives exactly the ids that the tokenizer would."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from llmserve.tokenization import turn_cache
from llmserve.tokenization.turn_cache import TurnCache

ADDED = [
    AddedToken("<a>", special=True),
    AddedToken("<b>", special=True, rstrip=True),
    AddedToken("<l>", special=True, lstrip=True),
    AddedToken("<w>", special=True, single_word=True),
    AddedToken("<n>", normalized=True),
    AddedToken("<hidden>", special=True),
    AddedToken("x<hid", normalized=False),
    AddedToken("<a>x", normalized=False, lstrip=True),
    AddedToken("<c>", special=True),
]
TEXTS = st.lists(st.sampled_from([*(token.content for token in ADDED), *"x <>\n", "xx"])).map(
    "".join
)


def sentencepiece_like(scheme):
    pieces = [*"▁x<>abclwnhide\n", "▁x", "xx", "▁▁"]
    merges = [("▁", "x"), ("x", "x"), ("▁", "▁")]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges))
    if scheme == "legacy":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.add_tokens(ADDED)
    encoded = []

    def encode_all(texts):
        encoded.extend(texts)
        return [encoding.ids for encoding in tokenizer.encode_batch(texts)]

    cache = TurnCache(ADDED, "".join(token.content for token in ADDED))
    return tokenizer, lambda text: cache.encode(text, encode_all), encoded


@pytest.mark.parametrize("scheme", ["first", "always", "legacy"])
def test_the_ids_are_the_tokenizers(scheme):
    tokenizer, encode, _ = sentencepiece_like(scheme)

    @given(TEXTS, TEXTS)
    def check(start, more):
        for text in (start, start + more, more + start):
            assert encode(text) == tokenizer.encode(text).ids

    check()


def test_only_new_turns_are_encoded_and_old_ones_are_evicted(monkeypatch):
    monkeypatch.setattr(turn_cache, "_MAX_BYTES", 1000)
    _, encode, encoded = sentencepiece_like("first")
    encode("<c>x<b>xx")
    encoded.clear()
    encode("<c>x<b>xx<c>a")
    assert encoded == ["<c>a"]
    encode("<c>b<c>c<c>d")
    encode("<c>x")
    assert encoded[-1] == "<c>x"

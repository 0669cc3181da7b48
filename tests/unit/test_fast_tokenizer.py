"""A tokenizer of another kind is converted, or refused if the result would give other ids.

tests/vllm/test_tokenizers.py does the same for Mistral's, whose library comes with vLLM.
"""

from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, normalizers

from llmserve.doctor.tokenizers import check_tokenizer
from llmserve.repository.profile import Profile
from llmserve.tokenization.vocabulary import Vocabulary
from llmserve.worker.checkpoint import CheckpointOptions, make_card
from llmserve.worker.spec import LoadError
from tests.standins import layout
from tests.standins.tiktoken_tokenizer import TikTokenTokenizer

# The order of these tokens decides which of many possible merges is made.
TEXT = (Path(__file__).read_text() + "中文abc 你好 123456 " * 9).encode()
NGRAMS = Counter(TEXT[at : at + n] for n in range(2, 6) for at in range(len(TEXT) - n))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tokens = [token for token, _ in NGRAMS.most_common(2000)]
    return layout.write_tiktoken(tmp_path_factory.mktemp("tiktoken") / "model", tokens)


@pytest.fixture(scope="module")
def original(folder):
    return TikTokenTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def card(folder, original):
    return card_for(folder, original)


@pytest.fixture(scope="module")
def vocabulary(card):
    return Vocabulary(card)


def card_for(folder, tokenizer):
    files = CheckpointOptions(model=str(folder), served_model_name=[])
    sizes = {"context_length": 4096, "vocab_size": len(tokenizer)}
    return make_card(files, tokenizer, {}, names=[], engine="", features=frozenset(), **sizes)


WORDS = st.sampled_from([*TEXT.decode().split(), " ", "  ", "\n", "<|end|>", "<think>"])


@given(st.lists(WORDS | st.text(max_size=4)).map("".join))
def test_a_tiktoken_tokenizer_keeps_its_ids(original, vocabulary, text):
    tokens = vocabulary.encode_raw(text)
    assert tokens == original.model.encode(text, allowed_special="all")
    assert b"".join(map(vocabulary.piece, tokens)) == text.encode()


def test_it_keeps_its_template_and_the_meaning_of_its_added_tokens(original, card, vocabulary):
    assert card.tokenizer.chat_template == layout.TEMPLATE
    assert card.tokenizer.special_tokens == {"bos_token": "[BOS]", "eos_token": "[EOS]"}
    assert card.end_tokens == [original.eos_token_id]
    end, think = original.convert_tokens_to_ids(["<|end|>", "<think>"])
    assert vocabulary.skipped_tokens & {end, think} == {end}
    assert end not in vocabulary.encode_rendered(vocabulary.escape("<|end|>"))


def test_a_tokenizer_that_does_more_than_its_encoding_is_refused(folder):
    class Lowering(TikTokenTokenizer):
        def _tokenize(self, text):
            return super()._tokenize(text.lower())

    with pytest.raises(LoadError, match=r"gives other ids for 'The quick.*--tokenizer"):
        card_for(folder, Lowering.from_pretrained(folder))


class Opaque:
    """This is a tokenizer that cannot be converted."""

    chat_template = None

    def __init__(self, original):
        self._original = original

    def __getattr__(self, name):
        return getattr(self._original, name)

    def __len__(self):
        return len(self._original)


def test_the_checkpoints_tokenizer_json_is_used_only_if_it_agrees(original, card, tmp_path):
    with pytest.raises(LoadError, match="cannot be converted"):
        card_for(tmp_path, Opaque(original))

    (file := tmp_path / "tokenizer.json").write_text(card.tokenizer.json)
    assert card_for(tmp_path, Opaque(original)).end_tokens == card.end_tokens

    file.write_text(card.tokenizer.json.replace("<|end|>", "<|other|>"))
    with pytest.raises(LoadError, match=r"gives other ids for '<\|other\|>'"):
        card_for(tmp_path, Opaque(original))

    composing = Tokenizer.from_str(card.tokenizer.json)
    composing.normalizer = normalizers.NFC()
    composing.save(str(file))
    with pytest.raises(LoadError, match="gives other ids for 'Größe"):
        card_for(tmp_path, Opaque(original))


def test_doctor_lets_such_a_model_load(folder):
    (finding,) = check_tokenizer(Profile(tokenizer=str(folder)), ask_hub=False)
    assert "tiktoken.model is converted" in finding.message
    assert not finding.is_error

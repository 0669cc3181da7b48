"""Checks that prompts get the same ids with fastokens as without it."""

import platform
from functools import cache

import pytest
from huggingface_hub import hf_hub_download
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, normalizers

from llmserve.tokenization.accelerated import AcceleratedEncoder
from llmserve.tokenization.vocabulary import Vocabulary
from tests.unit.toys import byte_tokenizer, toy_card

HAS_WHEEL = platform.machine() == "x86_64"
PIECES = [
    "'s",
    "'LL",
    " ",
    "  ",
    "\n",
    "\r\n",
    "123",
    "<|end_of_text|>",
    "<|im_end|>",
    "<tool_call>",
]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=8)).map("".join)


@cache
def loaded(source):
    reference = Tokenizer.from_file(hf_hub_download(source, "tokenizer.json"))
    reference.no_padding()
    reference.no_truncation()
    vocabulary = Vocabulary(toy_card(tokenizer=reference, context_length=2**20))
    vocabulary.accelerate()
    return reference, vocabulary


@pytest.mark.parametrize(
    ("source", "is_supported"),
    [
        ("ibm-granite/granite-4.0-350m", True),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", True),
        ("sentence-transformers/all-MiniLM-L6-v2", False),
    ],
)
@given(TEXTS)
@example(" " * 10**6)  # With SmolLM2's tokenizer, this overflows the library's regex engine.
def test_the_ids_are_those_of_tokenizers(source, is_supported, text):
    reference, vocabulary = loaded(source)
    assert bool(vocabulary._accelerated) == (is_supported and HAS_WHEEL)
    assert vocabulary.encode_raw(text) == reference.encode(text).ids
    assert vocabulary.encode_rendered(text) == reference.encode(text, add_special_tokens=False).ids


def test_it_is_not_used_if_it_disagrees():
    reference, other = byte_tokenizer(), byte_tokenizer()
    other.normalizer = normalizers.NFC()
    assert bool(AcceleratedEncoder.equal_to(reference, reference.to_str())) == HAS_WHEEL
    assert AcceleratedEncoder.equal_to(reference, other.to_str()) is None

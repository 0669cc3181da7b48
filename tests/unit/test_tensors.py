from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc.model_config_pb2 import ModelConfig
from tritonclient.utils import serialize_byte_tensor

from llmserve.backends.text_reader import TextReader
from llmserve.protocol.tasks import Generate
from llmserve.tokenization.vocabulary import Vocabulary
from llmserve.triton.tensors import Signature, Tensor
from tests.unit.toys import toy_card

VOCABULARY = Vocabulary(toy_card())


@given(st.lists(st.text(), min_size=1))
def test_strings_are_packed_as_tritons_own_client_packs_them(texts):
    tensor = Tensor.of(texts, "BYTES", 2)
    assert tensor.values() == [text.encode() for text in texts]
    assert tensor.content == serialize_byte_tensor(tensor.array()).item()


def test_only_what_is_declared_is_sent_and_as_it_is_declared():
    declared = [{"name": name, "data_type": "TYPE_UINT64", "dims": [1]} for name in "ab"]
    signature = Signature(ModelConfig(max_batch_size=4, input=declared))
    assert signature.tensors({"a": 1, "b": None, "c": 3}) == {
        "a": Tensor("UINT64", (1, 1), b"\1" + bytes(7))
    }


@given(st.text("a é🦜\ufffd\n"))
def test_cumulative_text_comes_out_once_however_its_characters_are_cut(text):
    reader = TextReader(Generate([1], 10**6), VOCABULARY, cumulative=True)
    whole = text.encode()
    so_far = (whole[:end].decode(errors="replace").encode() for end in range(len(whole) + 1))
    deltas = [*(reader.feed({"text_output": [prefix]}) for prefix in so_far), reader.end()]
    assert "".join(delta.chunk.text for delta in deltas) == text


def test_a_reply_that_is_revised_or_left_unfinished_is_a_failure():
    reader = TextReader(Generate([1], 9), VOCABULARY, cumulative=True)
    assert not reader.feed({"text_output": [b"ab"], "finish_reason": [b"None"]}).is_last
    assert reader.feed({"text_output": [b"ac"]}).failure
    assert reader.feed({"text_output": [b"ab"], "finish_reason": [b"timeout"]}).failure
    assert reader.end().failure


@given(st.text("abé🦜 ", max_size=300), st.integers(1, 7))
def test_bytes_in_any_pieces_give_the_same_text_and_count(text, size):
    reader = TextReader(Generate([1], 10**6), VOCABULARY, obeys_limit=False)
    whole = text.encode()
    pieces = (whole[at : at + size] for at in range(0, len(whole), size))
    chunks = [reader.feed({"text_output": [piece]}).chunk for piece in pieces]
    assert "".join(chunk.text for chunk in chunks) == text
    expected = len(VOCABULARY.encode_raw(text, add_special_tokens=False))
    assert 0 <= sum(chunk.tokens for chunk in chunks) - expected <= len(text) // 100

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from llmserve.tokenization.detokenizer import Detokenizer
from llmserve.tokenization.stops import StopFilter
from llmserve.tokenization.vocabulary import Vocabulary
from tests.unit.toys import START, toy_card

VOCABULARY = Vocabulary(toy_card())


def filtered(pieces, stops):
    stop_filter, shown = StopFilter(stops), ""
    for piece in pieces:
        shown += stop_filter.feed(piece)
        if stop_filter.stopped:
            return shown, True
    return shown + stop_filter.flush(), False


def expected(text, stops):
    for end in range(len(text) + 1):
        if ended := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(map(len, ended))], True
    return text, False


@given(
    st.text("abc", max_size=20),
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
    st.sets(st.integers(0, 20)),
)
def test_the_result_is_the_same_however_the_text_is_chunked(text, stops, cuts):
    pieces = [text[start:end] for start, end in pairwise([0, *sorted(cuts), 20])]
    assert filtered(pieces, stops) == expected(text, stops)


def test_only_a_possible_start_is_held_back():
    stop_filter = StopFilter(["END"])
    assert [stop_filter.feed(piece) for piece in ("aE", "N", "x")] == ["a", "", "ENx"]


@given(st.text(max_size=20))
def test_characters_split_across_tokens_survive(text):
    detokenizer = Detokenizer(VOCABULARY)
    pieces = [detokenizer.feed(token) for token in VOCABULARY.encode_rendered(text)]
    assert "".join(pieces) == text


def test_an_incomplete_character_is_replaced():
    detokenizer = Detokenizer(VOCABULARY)
    pieces = [detokenizer.feed(token) for token in VOCABULARY.encode_rendered("a🦜")[:-1]]
    assert (pieces, detokenizer.flush()) == (["a", "", "", ""], "\ufffd")


def test_special_tokens_are_skipped():
    assert Detokenizer(VOCABULARY).feed(START) == ""

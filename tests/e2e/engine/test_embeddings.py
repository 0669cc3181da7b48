import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from tests.e2e.engine.conftest import EMBEDDER
from tests.replies import error_reply

TEXTS = ["Tides", "The moon pulls the sea. " * 30, "Ünïcode 鱻", "a"] * 3


@pytest.fixture(scope="module")
def original():
    return SentenceTransformer(EMBEDDER)


def vectors(server, **fields):
    reply = server.openai.embeddings.create(model="minilm", **fields)
    return np.array([item.embedding for item in reply.data])


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings_equal_sentence_transformers(server, original, encoding):
    found = vectors(server, input=TEXTS, **encoding)
    np.testing.assert_allclose(found, original.encode(TEXTS), atol=1e-5)


def test_token_ids_and_fewer_dimensions(server, original):
    tokens = original.tokenizer(TEXTS[:2])["input_ids"]
    expected = original.encode(TEXTS[:2], truncate_dim=64, normalize_embeddings=True)
    np.testing.assert_allclose(vectors(server, input=tokens, dimensions=64), expected, atol=1e-5)


def test_a_long_text_is_refused_rather_than_cut(server):
    assert vectors(server, input="a " * 254).shape == (1, 384)
    response = server.http.post("/v1/embeddings", json={"model": "minilm", "input": "a " * 255})
    assert error_reply(response, 400).code == "context_length_exceeded"

"""Compares a real reranker and a real classifier with plain transformers."""

import os

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.e2e.engine.conftest import VLLM_ENVIRONMENT
from tests.e2e.harness import KEY, Server, llmserve, write_model
from tests.replies import error_reply

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin is well known for its museums. " * 9,
    "Berlin had a population of 3,520,031 registered inhabitants.",
    "Many people live there.",
    "Ünïcode 鱻 [SEP] and a dull, tedious film",
    "It is a city.",
]


@pytest.fixture(scope="module")
def server(engine, pytestconfig, tmp_path_factory):
    """Serves both models. Starting vLLM is slow, so it runs the classifier only on request."""
    if engine == "tensorrt-llm":
        pytest.skip("The tensorrt-llm engine serves no classifiers.")
    repository, python = tmp_path_factory.mktemp("scoring"), pytestconfig.getoption("engine_python")
    write_model(repository / "rerank", {"model": RERANKER, "enforce_eager": True}, engine, python)
    where = (engine, python) if os.environ.get("CLASSIFY_ON_ENGINE") else ("transformers",)
    write_model(repository / "classify", {"model": CLASSIFIER, "enforce_eager": True}, *where)
    with Server("--model-repository", repository, env=VLLM_ENVIRONMENT) as server:
        assert "Not serving" not in server.output, server.output
        yield server


@torch.no_grad()
def original(name, *texts, **options):
    inputs = AutoTokenizer.from_pretrained(name)(
        *texts, padding=True, return_tensors="pt", **options
    )
    return AutoModelForSequenceClassification.from_pretrained(name)(**inputs).logits


def post(server, path, **body):
    return server.http.post(path, json=body).raise_for_status().json()


def test_relevance_is_the_sigmoid_of_the_original_logit(server):
    logits = original(RERANKER, [QUERY] * len(TEXTS), TEXTS)[:, 0]
    results = post(server, "/v2/rerank", model="rerank", query=QUERY, documents=TEXTS)["results"]
    order = logits.argsort(descending=True).tolist()
    assert [result["index"] for result in results] == order
    found = [result["relevance_score"] for result in results]
    np.testing.assert_allclose(found, logits.sigmoid()[order], rtol=1e-3)


def test_a_long_pair_is_refused_or_cut_as_transformers_cuts_it(server):
    texts = [TEXTS[0] * 8, TEXTS[1]]
    body = {"model": "rerank", "queries": QUERY, "documents": texts, "use_activation": False}
    refusal = error_reply(server.http.post("/v1/score", json=body), 400)
    assert refusal.code == "context_length_exceeded"
    data = post(server, "/v1/score", **body, truncate_prompt_tokens=-1)["data"]
    expected = original(RERANKER, [QUERY] * 2, texts, truncation=True)[:, 0]
    np.testing.assert_allclose([item["score"] for item in data], expected, atol=1e-3)


def test_probabilities_are_the_softmax_of_the_original_logits(server):
    logits = original(CLASSIFIER, TEXTS)
    data = post(server, "/classify", model="classify", input=TEXTS)["data"]
    np.testing.assert_allclose([item["probs"] for item in data], logits.softmax(1), rtol=1e-3)
    labels = [("NEGATIVE", "POSITIVE")[index] for index in logits.argmax(1)]
    assert [item["label"] for item in data] == labels


def test_llmserve_check_passes(server):
    output = llmserve("check", "--url", server.url, "--api-key", KEY)
    assert output.count("alone and in a batch") == 2

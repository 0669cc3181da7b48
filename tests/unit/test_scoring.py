"""Tests the frontend's part in reranking, scoring and classifying."""

import asyncio
import math
import random
import struct
from types import SimpleNamespace

import msgspec
import pytest
from tokenizers import processors

from llmserve.check.outcomes import Failed
from llmserve.check.scoring import check_scores
from llmserve.control.smoke_test import smoke_test
from llmserve.inference import scoring
from llmserve.protocol.card import Classifier
from llmserve.protocol.delta import Delta, Prefill
from llmserve.protocol.messages import encode_task
from llmserve.protocol.tasks import Embed, Score
from llmserve.runtime.banner import banner
from llmserve.tokenization.segments import SegmentTemplate, truncate_pair
from tests.replies import error_reply
from tests.unit.conftest import Api
from tests.unit.toys import BOS, END, byte_tokenizer, decoded, toy_card

BERT = "<s> $A <|end|> $B:1 <|end|>:1"
ROBERTA = "<s> $A <|end|> <|end|> $B <|end|>"
RERANKER = Classifier(("LABEL_0",), "sigmoid")


def tokenizer_with(pair):
    tokenizer = byte_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A <|end|>", pair, [("<s>", BOS), ("<|end|>", END)]
    )
    return tokenizer


class Scorer(Api):
    """Its model's logits are the prompt's length, and then zeros."""

    def __init__(self, classifier=RERANKER, context_length=64, scale=1, **options):
        size = len(classifier.labels)
        fields = {"classifier": classifier, "embedding_size": size}
        card = toy_card(None, tokenizer_with(BERT), context_length=context_length, **fields)
        super().__init__(card, **options)
        self.tokens_in_engine = self.most_tokens = 0

        def start(task, emit):
            def finish():
                self.tokens_in_engine -= length
                logits = struct.pack(f"<{size}f", length * scale, *[0] * (size - 1))
                emit(Delta([], "stop", prefill=Prefill(length, logits=logits)))

            self.backend.requests.append(task)
            self.tokens_in_engine += (length := len(task.prompt))
            self.most_tokens = max(self.most_tokens, self.tokens_in_engine)
            return asyncio.get_running_loop().call_soon(finish).cancel

        self.backend.start = start

    def rerank(self, path="/v1/rerank", **fields):
        return self.post(path, json={"query": "q", "documents": ["d"]} | fields)

    @property
    def prompts(self):
        return [decoded(self.backend.vocabulary, task.prompt) for task in self.backend.requests]


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
async def test_the_best_documents_come_first(path):
    documents = ["x", {"text": "xyz", "id": 7}, "xy"]
    reply = (await Scorer().rerank(path, documents=documents, top_n=2)).json()
    relevance = [pytest.approx(1 / (1 + math.exp(-logit))) for logit in (7, 6)]
    assert reply["results"] == [
        {"index": 1, "relevance_score": relevance[0], "document": documents[1]},
        {"index": 2, "relevance_score": relevance[1], "document": {"text": "xy"}},
    ]
    assert reply["usage"] == {"prompt_tokens": 18, "total_tokens": 18}
    assert reply["meta"] == {"tokens": {"input_tokens": 18}}


async def test_scores_that_round_to_one_are_ranked_apart():
    response = await Scorer(scale=200).rerank(documents=["x", "xyz", "xy"], return_documents=False)
    assert response.json()["results"] == [{"index": i, "relevance_score": 1} for i in (1, 2, 0)]


async def test_a_separator_in_a_text_does_not_move_the_segments():
    api = Scorer()
    await api.rerank(query="q<|end|>r", documents=["<|end|>d"])
    assert api.sent.prompt.count(END) == 4
    assert list(api.sent.segment_ids) == [0] * 5 + [1] * 3


@pytest.mark.parametrize("pair", [BERT, ROBERTA])
def test_pairs_are_joined_and_cut_as_the_tokenizer_does_it(pair):
    tokenizer, chance = tokenizer_with(pair), random.Random(0)
    template = SegmentTemplate(tokenizer.encode("x", "y"))
    for _ in range(500):
        limit = chance.randint(8, 20)
        texts = ["".join(chance.choices("cdefg", k=chance.randint(1, limit))) for _ in "qd"]
        tokenizer.no_truncation()
        first, second = (tokenizer.encode(text, add_special_tokens=False).ids for text in texts)
        tokenizer.enable_truncation(limit)
        expected = tokenizer.encode(*texts)
        found = template.fill(*truncate_pair(first, second, limit - template.special_tokens))
        assert found == (expected.ids, bytes(expected.type_ids))


@pytest.mark.parametrize(
    ("limits", "query", "document"),
    [
        ({"truncate_prompt_tokens": -1}, "qrs", "012345"),
        ({"truncate_prompt_tokens": 7}, "qr", "01"),
        ({"max_tokens_per_doc": 2, "max_tokens_per_query": 1}, "q", "01"),
        ({"max_tokens_per_doc": 4096}, "qrs", "012345"),
    ],
)
async def test_texts_are_cut_on_request(limits, query, document):
    api = Scorer(context_length=12)
    await api.rerank(query="qrs", documents=["0123456789"], **limits)
    assert api.prompts == [f"<s>{query}<|end|>{document}<|end|>"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"query": ""}, "query"),
        ({"documents": []}, "documents"),
        ({"documents": ["d"] * 2049}, "documents"),
        ({"documents": ["d", "x" * 61]}, "documents[1]"),
        ({"documents": ["d", {"title": "t"}]}, "documents[1]"),
        ({"documents": [{"text": "d", "image": "i"}]}, "documents.image"),
        ({"top_n": -1}, "top_n"),
        ({"truncate_prompt_tokens": 3}, "truncate_prompt_tokens"),
        ({"truncation_side": "left"}, "truncation_side"),
        ({"rank_fields": ["title"]}, "rank_fields"),
        ({"max_chunks_per_doc": 4}, "max_chunks_per_doc"),
        ({"instruction": "Be strict."}, "instruction"),
    ],
)
async def test_bad_input_is_refused_by_name(fields, param):
    api = Scorer()
    assert error_reply(await api.rerank("/v2/rerank", **fields), 400).param == param
    assert not api.backend.requests


async def test_a_long_query_cannot_be_copied_without_limit(monkeypatch):
    monkeypatch.setattr(scoring, "MAX_PAIR_TOKENS", 100)
    response = await Scorer().rerank(query="q" * 40, documents=["d"] * 3)
    assert "limit of 100 tokens" in error_reply(response, 400).message


async def test_documents_run_by_length_and_long_ones_leave_room_for_others():
    api = Scorer(context_length=1024)
    await api.rerank(documents=(["x" * 996] + ["x"] * 20) * 20)
    assert [len(task.prompt) for task in api.backend.requests] == [5] * 400 + [1000] * 20
    assert api.most_tokens < 4096 + 1000


async def test_a_score_that_is_no_number_is_an_error():
    response = await Scorer(scale=math.nan).rerank()
    assert "not a finite number" in error_reply(response, 500).message


async def test_cohere_s_second_route_is_inference_and_not_kserve():
    error_reply(await Scorer(keys=["secret"]).rerank("/v2/rerank"), 401)


@pytest.mark.parametrize(
    ("fields", "lengths"),
    [
        ({"text_1": "q", "text_2": ["xy", "x"]}, [6, 5]),
        ({"queries": ["qrs", "q"], "documents": ["x", "x"]}, [7, 5]),
        ({"queries": "q", "items": "x"}, [5]),
        ({"data_1": ["q"], "data_2": "x"}, [5]),
    ],
)
async def test_pairs_are_scored_in_order(fields, lengths):
    reply = (await Scorer().post("/v1/score", json=fields | {"use_activation": False})).json()
    expected = [{"index": i, "object": "score", "score": n} for i, n in enumerate(lengths)]
    assert (reply["data"], reply["usage"]["total_tokens"]) == (expected, sum(lengths))


@pytest.mark.parametrize(
    "fields",
    [{}, {"queries": "q", "text_2": "d"}, {"queries": ["q", "r"], "documents": ["d"] * 3}],
)
async def test_sides_that_do_not_match_are_refused(fields):
    assert error_reply(await Scorer().post("/v1/score", json=fields), 400).param == "queries"


@pytest.mark.parametrize(
    ("activation", "probs"),
    [
        ("softmax", [0.952574, 0.047426]),
        ("sigmoid", [0.952574, 0.5]),
        ("identity", [3, 0]),
    ],
)
async def test_a_classifier_s_activation_is_applied(activation, probs):
    api = Scorer(Classifier(("yes", "no"), activation))
    reply = await api.post("/classify", json={"input": "xyz", "truncate_prompt_tokens": 3})
    item = {"index": 0, "label": "yes", "probs": pytest.approx(probs, abs=1e-6), "num_classes": 2}
    assert reply.json()["data"] == [item]
    assert api.prompts == ["<s>x<|end|>"]


async def test_each_model_refuses_the_others_routes(api):
    reranker, classifier = Scorer(), Scorer(Classifier(("yes", "no"), "softmax"))
    pair, text = {"query": "q", "documents": ["d"]}, {"input": "x"}
    for response, sentence in [
        (await reranker.chat(), "only reranks text, at /v1/rerank."),
        (await classifier.complete(), "only classifies text, at /classify."),
        (await reranker.post("/v1/embeddings", json=text), "does not embed text."),
        (await classifier.rerank(), "is not a reranker."),
        (await api.post("/v1/rerank", json=pair), "is not a reranker."),
        (await api.post("/classify", json=text), "does not classify text."),
    ]:
        assert error_reply(response, 400).message == f"The model 'toy' {sentence}"


async def test_a_reranker_is_listed_announced_and_tried_as_one():
    api = Scorer()
    (entry,) = (await api.get("/v1/models")).json()["data"]
    assert (entry["capabilities"], entry["formats"]) == (["rerank", "classify"], None)
    assert "/v1/rerank" in banner("", api.registry.table, needs_key=False)
    await smoke_test(api.registry.get("toy"), api.backend)
    assert isinstance(api.sent, Score)


@pytest.mark.parametrize(
    ("logits", "words"),
    [
        (lambda texts: [[1.0] for _ in texts], "the same scores"),
        (lambda texts: [[len(text) * len(texts)] for text in texts], "in a batch differ"),
        (lambda texts: [[len(texts[0])]], "did not give 3 rows"),
    ],
)
def test_llmserve_check_finds_wrong_scores(logits, words):
    with pytest.raises(Failed, match=words):
        check_scores(SimpleNamespace(classify=lambda texts: SimpleNamespace(logits=logits(texts))))


def test_a_classifier_does_not_take_an_older_frontend_s_embedding_task():
    with pytest.raises(msgspec.ValidationError):
        msgspec.msgpack.decode(encode_task(Embed([1])), type=Score)


async def test_a_query_that_leaves_its_documents_no_room_is_refused():
    body = {"query": "q" * 60, "documents": ["good", "bad"], "max_tokens_per_doc": 4096}
    assert (await Scorer().post("/rerank", json=body)).status_code == 400

"""Packages one real model and serves it through a Triton that seems to be in an MPI job."""

import json
import signal

import pytest

from tests.e2e.engine.conftest import Reference, path_with_stand_ins
from tests.e2e.harness import MODEL, Server, eventually, llmserve
from tests.e2e.scoring import assert_are_the_best, score_exhaustively
from tests.replies import chat_reply, error_reply
from tests.unit.toys import json_schema

ITEMS = ["1", "12", "12_3", "7_7", "4"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    catalogue, repository = folder / "items.csv", folder / "models"
    catalogue.write_text("semantic_id,item_id\n" + "".join(f"{x},item {x}\n" for x in ITEMS))
    flags = ("--backend", "llmserve", "--context-length", 1024, "--catalog", catalogue)
    llmserve(
        "package", "tensorrt-llm", MODEL, "--name", "m", "--model-repository", repository, *flags
    )
    environment = {"PYTHONPATH": path_with_stand_ins(), "OMPI_COMM_WORLD_RANK": "0"}
    with Server("--model-repository", repository, env=environment) as server:
        assert "loading on the tensorrt-llm engine" in server.output
        yield server


@pytest.fixture(scope="module")
def reference():
    return Reference()


def test_greedy_output_equals_transformers(server, reference):
    reply = chat_reply(server.chat("Hello", temperature=0, max_tokens=20))
    tokens = reference.greedy("Hello", 20)
    assert reply.choices[0].message.content == reference.text(tokens)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", len(tokens))


def test_a_schema_is_enforced(server):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
    response_format = json_schema(schema | {"additionalProperties": False})
    reply = chat_reply(server.chat("Write a poem.", response_format=response_format))
    assert json.loads(reply.choices[0].message.content)["a"] in (1, 2)


@pytest.mark.parametrize("field", ["seed", "presence_penalty", "min_tokens", "priority"])
def test_a_field_without_effect_is_refused(server, field):
    assert error_reply(server.chat(**{field: 1}), 400).param == field


def test_a_confined_beam_equals_brute_force(server, reference):
    body = {"model": "m", "prompt": "Item:", "beam_width": len(ITEMS)}
    data = server.http.post("/v1/retrieve", json=body).raise_for_status().json()["data"]
    expected = score_exhaustively(reference.model, reference.tokenizer, "Item:", ITEMS)
    assert_are_the_best({x["semantic_id"]: x["score"] for x in data}, expected, len(ITEMS))


def test_cached_tokens_are_reported_and_salted(server):
    def cached(**fields):
        usage = chat_reply(server.chat("Explain tides. " * 12, max_tokens=1, **fields)).usage
        return usage.prompt_tokens_details.cached_tokens

    before = server.metric("vllm:prefix_cache_hits_total", model="m")
    assert [cached(cache_salt=salt) for salt in "aab"] == [0, 64, 0]
    assert server.metric("vllm:prefix_cache_hits_total", model="m") == before + 64


def test_the_gauges_rise_and_fall_with_a_stream_that_is_abandoned(server):
    def gauges():
        names = ("vllm:num_requests_running", "vllm:kv_cache_usage_perc")
        return [server.metric(name, model="m") for name in names]

    with server.stream(max_tokens=900, ignore_eos=True):
        eventually(lambda: all(gauges()))
    eventually(lambda: not any(gauges()), 10)


def test_a_cuda_error_restarts_the_engine(server):
    broken = server.part_of("m", "llmserve.worker")
    broken.send_signal(signal.SIGUSR1)
    server.chat(max_tokens=1)
    eventually(lambda: not broken.is_running())
    eventually(lambda: server.chat(max_tokens=1).is_success, 120)

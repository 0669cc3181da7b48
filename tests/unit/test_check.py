"""Runs `llmserve check` against a sound server, and against one fault at a time."""

import contextlib
import itertools
import re

import httpx
import pytest
from typer.testing import CliRunner

from llmserve.check import metrics
from llmserve.cli.main import app
from llmserve.inference.keys import KeyLimits
from llmserve.protocol.card import ALL_FEATURES
from tests.check_table import check_table
from tests.e2e.harness import free_port
from tests.unit.faulty_server import Fault, FaultyServer
from tests.unit.toys import byte_tokenizer, toy_card

THINKING = (
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n<think>"
    "{% if enable_thinking is false %}</think>{% endif %}{% endif %}"
)
THINKER = toy_card(THINKING, byte_tokenizer(ordinary=["<think>", "</think>"]))
EMBEDDER = toy_card(None, embedding_size=8)
PASSED, FAILED, NOT_APPLICABLE = "passed", "FAILED", "not applicable"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(metrics, "_POLL_SECONDS", 0.05)
    monkeypatch.setattr(metrics, "_SETTLE_SECONDS", 1)


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda card, **options: stack.enter_context(FaultyServer(card, **options).running())


def run(url, *flags):
    unset = {"LLMSERVE_API_KEY": None}
    return CliRunner().invoke(app, ["check", "--url", url, *flags], env=unset)


def rows_with(outcome, server, *flags):
    """Returns the detail of each check that ended so. The exit status must agree with the table."""
    result = run(server.url, *flags)
    rows = check_table(result.output)["toy"]
    assert list(rows)[-1] == "metrics", result.output
    assert result.exit_code == any(found == FAILED for found, _ in rows.values())
    assert outcome == FAILED or result.exit_code == 0, result.output
    return {check: detail for check, (found, detail) in rows.items() if found == outcome}


def ignoring(field):
    return Fault(lambda body: body.pop(field, None))


def changing(field, change):
    return Fault(lambda body: field in body and body.update({field: change(body[field])}))


def replacing(pattern, new, path="/v1/chat"):
    return Fault(reply=lambda piece: re.sub(pattern, new, piece), path=path)


def cutting(role, length):
    def cut(messages):
        return [
            m | {"content": m["content"][:length]} if m["role"] == role else m for m in messages
        ]

    return changing("messages", cut)


def test_a_sound_server_passes_however_poorly_its_model_answers(serve):
    assert list(rows_with(PASSED, serve(THINKER))) == [
        *("streaming", "stop strings", "seeds", "schema", "tool loop", "thinking", "cancelling"),
        *("long prompt", "metrics"),
    ]


FAULTS = {
    "a chunk is lost": (replacing(rb'"content":"P"}', b'"content":""}'), "streaming", "The stream"),
    "max_tokens is raised": (changing("max_tokens", lambda n: n + (n == 24)), "streaming", "25"),
    "stop is ignored": (ignoring("stop"), "stop strings", "has the stop string"),
    "stop is cut short": (changing("stop", lambda _: ["le"]), "stop strings", "gave 'Purp'"),
    "seed is ignored": (ignoring("seed"), "seeds", "Only 0 of 6"),
    "seed is fixed": (changing("seed", lambda _: 0), "seeds", "Different seeds all gave"),
    "the schema is ignored": (ignoring("response_format"), "schema", "does not match"),
    "tool_choice is ignored": (ignoring("tool_choice"), "tool loop", "A call was required"),
    "arguments are garbled": (
        replacing(rb'"arguments":"Q', b'"arguments":"'),
        "tool loop",
        "match",
    ),
    "a call ends in stop": (replacing(rb':"tool_calls"', b':"stop"'), "tool loop", "in 'stop'"),
    "results are dropped": (cutting("tool", 1), "tool loop", "did not reach the prompt"),
    "the effort is ignored": (ignoring("reasoning_effort"), "thinking", "is 'none'"),
    "thinking is always off": (
        changing("reasoning_effort", lambda _: "none"),
        "thinking",
        "neither",
    ),
    "streams are buffered": (Fault(buffers=True), "cancelling", "did not see the client leave"),
    "long prompts are cut": (cutting("user", 500), "long prompt", "The server read"),
    "overlong prompts are cut": (cutting("user", 1900), "long prompt", "was accepted"),
    "counters stand still": (
        replacing(rb"(llmserve_prompt_tokens_total\S+) .*", rb"\1 7", "/metrics"),
        "metrics",
        "not counted",
    ),
    "metrics are garbled": (replacing(b"# TYPE", b"TYPE", "/metrics"), "metrics", "Prometheus"),
    "a source is down": (
        replacing(rb"\A#", b'llmserve_metrics_source_up{source="triton"} 0\n#', "/metrics"),
        "metrics",
        "'triton'",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_its_own_check_and_no_other(serve, name):
    server = serve(THINKER)
    server.fault, check, words = FAULTS[name]
    failed = rows_with(FAILED, server)
    assert list(failed) == [check]
    assert words in failed[check]


@pytest.mark.parametrize(
    ("fault", "check", "words"),
    [
        (ignoring("stream"), "streaming", "not an event stream"),
        (ignoring("stream_options"), "streaming", "no 'usage'"),
        (replacing(rb"data: \[DONE\]", b""), "streaming", "without [DONE]"),
        (
            replacing(rb"data: \[DONE\]", rb'data: {"error":{"message":"A\\nB"}}'),
            "streaming",
            "A B",
        ),
        (replacing(rb'"choices":\[', b'"choices":[7,'), "seeds", "not in OpenAI's format"),
        (replacing(rb'"content":"P"', b'"content":"</think>"'), "thinking", "marker"),
        (replacing(rb'"(content|reasoning\w*)":"."', rb'"\1":""'), "thinking", "arrived"),
        (changing("model", lambda _: "gone"), "schema", "answered 404"),
    ],
)
def test_a_broken_reply_is_reported_in_its_row(serve, fault, check, words):
    server = serve(THINKER)
    server.fault = fault
    assert words in rows_with(FAILED, server)[check]


@pytest.mark.parametrize("step_seconds", [0.001, 0.07], ids=["finishes", "slower than the polls"])
def test_an_engine_that_goes_on_after_a_cancel_fails_unless_it_has_other_users(serve, step_seconds):
    server = serve(toy_card(context_length=512))
    server.model.stops_when_cancelled, server.model.step_seconds = False, step_seconds
    assert rows_with(FAILED, server) == {
        "cancelling": "The engine went on generating after the client had left."
    }
    server.other_requests = 1
    assert "cannot show the engine stop" in rows_with(PASSED, server)["cancelling"]


def test_replies_that_differ_once_are_not_a_fault(serve):
    server, calls = serve(toy_card()), itertools.count()
    server.fault = Fault(lambda body: next(calls) or body.update(temperature=2))
    assert "streaming" in rows_with(PASSED, server)


def test_a_field_that_is_refused_by_name_is_not_a_fault(serve):
    server = serve(toy_card(features=ALL_FEATURES - {"seed", "grammar", "guide"}))
    skipped = rows_with(NOT_APPLICABLE, server)
    assert {check: detail.split()[0] for check, detail in skipped.items()} == {
        "seeds": "'seed'",
        "schema": "'response_format'",
        "tool loop": "'tool_choice'",
        "thinking": "The",
    }


def test_a_model_that_says_little_or_thinks_for_ever_is_not_a_fault(serve):
    server = serve(THINKER)
    server.model.answer, server.model.thought = "No.", "Hmm. " * 300
    assert list(rows_with(NOT_APPLICABLE, server)) == ["stop strings", "schema", "tool loop"]


def test_a_context_that_is_too_short_for_a_check_is_not_a_fault(serve):
    skipped = rows_with(NOT_APPLICABLE, serve(toy_card(context_length=256)))
    assert skipped["tool loop"] == "The context has only 256 tokens."


def test_a_stream_that_is_one_chunk_fails(serve):
    server = serve(toy_card())
    server.fault = replacing(rb'"delta":\{"content":"[^P]"', b'"delta":{"content":""')
    assert rows_with(FAILED, server)["streaming"] == "24 tokens arrived in 1 chunk of text."


def test_a_model_with_no_chat_template_is_checked_through_completions(serve):
    assert list(rows_with(NOT_APPLICABLE, serve(toy_card(None)))) == ["tool loop", "thinking"]


def test_an_embedding_model_gets_the_checks_that_apply(serve):
    server = serve(EMBEDDER)
    assert list(rows_with(PASSED, server)) == ["embeddings", "long prompt", "metrics"]
    for fault, words in [
        (changing("input", lambda texts: texts[::-1]), "in a batch differs"),
        (ignoring("dimensions"), "'dimensions'"),
    ]:
        server.fault = fault
        assert words in rows_with(FAILED, server)["embeddings"]


def test_its_load_is_bounded_whatever_the_context(serve):
    server = serve(toy_card(context_length=2**20))
    assert rows_with(FAILED, server, "--prompt-tokens", "3000") == {}
    tasks = server.model.requests
    assert len(tasks) <= 25
    assert 2900 < max(len(task.prompt) for task in tasks) <= 3000
    assert sum(task.max_tokens for task in tasks) < 4096 + 500


def test_a_reply_that_drips_past_the_timeout_fails(serve):
    server = serve(toy_card(context_length=2**14))
    slow = {"ignore_eos": True, "max_tokens": 5000}
    server.fault = Fault(
        lambda body: body.get("stop") and body["stream"] and body.update(slow, stop=[])
    )
    failed = rows_with(FAILED, server, "--timeout", "2")
    assert failed["stop strings"] == "The reply took longer than --timeout, 2 s."


def test_it_waits_for_a_rate_limit(serve):
    server = serve(EMBEDDER, limits=KeyLimits(requests_per_minute=240))
    with httpx.Client(base_url=server.url) as http:
        assert any(http.post("/v1/embeddings").status_code == 429 for _ in range(2000))
    assert len(rows_with(PASSED, server)) == 3


def test_the_url_may_end_in_v1_and_the_key_is_sent(serve):
    server = serve(EMBEDDER, keys=["right"])
    result = run(f"{server.url}/v1/", "--api-key", "right", "--model", "toy")
    assert result.exit_code == 0
    assert result.output.startswith(f"Checking the server at {server.url},")
    assert result.output.endswith("3 passed, 0 failed, 0 not applicable.\n")


@pytest.mark.parametrize(
    ("url", "flags", "words"),
    [
        ("{url}", ["--api-key", "wrong"], "refused the key"),
        ("{url}", [], "refused the key"),
        ("{url}/v1/chat/completions", ["--api-key", "right"], "with no route after it"),
        ("{url}", ["--api-key", "right", "--model", "gone"], "no model 'gone'; it has toy"),
        ("127.0.0.1:{closed}", [], "cannot be reached"),
    ],
)
def test_a_mistake_gets_one_line(serve, url, flags, words):
    server = serve(EMBEDDER, keys=["right"])
    result = run(url.format(url=server.url, closed=free_port()), *flags)
    (line,) = result.output.splitlines()
    assert (result.exit_code, line[:7]) == (1, "error: ")
    assert words in line

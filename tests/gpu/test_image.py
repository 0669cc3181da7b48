"""Tests a real model on each real backend of the Triton that is installed here."""

import json
import shutil
import subprocess
from typing import Literal

import pytest
from pydantic import BaseModel

from llmserve.doctor.machine import Machine
from llmserve.repository.releases import has_engines
from llmserve.triton.installation import find
from tests.check_table import check_table
from tests.e2e.harness import KEY, LLMSERVE, MODEL, Server, eventually, llmserve
from tests.replies import chat_chunks, chat_reply, error_reply, streamed_text

MACHINE = Machine.detect(find())
FLAVOURS = {}
if MACHINE.has_stock_backend:
    FLAVOURS["stock"] = ("vllm", "--backend", "stock")
    FLAVOURS["stock-xgrammar"] = (*FLAVOURS["stock"], "--triton-release", "25.09")
if MACHINE.vllm and tuple(map(int, MACHINE.vllm.version.split(".")[:2])) >= (0, 27):
    FLAVOURS["llmserve"] = ("vllm", "--engine-python", shutil.which("python3"))
if MACHINE.tensorrt_llm:
    FLAVOURS["llm-api"] = ("tensorrt-llm",)
    # This one fails, with the way out, until the packages in docs/tensorrt-llm.md are added.
    python = shutil.which("tensorrt-llm-python") or shutil.which("python3")
    own = ("--backend", "llmserve", "--engine-python", python)
    FLAVOURS["llmserve-tensorrt-llm"] = ("tensorrt-llm", *own)
    if has_engines(MACHINE.tensorrt_llm.version):
        FLAVOURS["engine"] = ("tensorrt-llm", "--build", "--max-batch-size", 8)
assert FLAVOURS, "this machine's Triton has neither vLLM nor TensorRT-LLM: see docs/testing.md"


class Mood(BaseModel):
    mood: Literal["glad", "sad"]
    is_sure: bool


@pytest.fixture(scope="module", params=FLAVOURS)
def flavour(request):
    return request.param


@pytest.fixture(scope="module")
def server(flavour, pytestconfig, tmp_path_factory):
    kind, *flags = FLAVOURS[flavour]
    flags += [f"--engine-arg={pair}" for pair in pytestconfig.getoption("engine_arg")]
    where = ("--model-repository", tmp_path_factory.mktemp("models"))
    llmserve("package", kind, MODEL, "--name", "m", "--context-length", 1024, *flags, *where)
    llmserve("doctor", *where)
    with Server(*where) as server:
        yield server


def choice(server, content="What is the capital of France?", **fields):
    return chat_reply(server.chat(content, **{"max_tokens": 48} | fields)).choices[0]


def test_llmserve_check_finds_no_fault(server, flavour):
    command = [LLMSERVE, "check", "--url", server.url, "--api-key", KEY]
    result = subprocess.run(command, capture_output=True, text=True)
    print(result.stdout, result.stderr)
    rows = check_table(result.stdout)["m"]
    assert "metrics" in rows  # That is the last row.
    # Up to Triton 26.07, the stock LLM-API model sends its whole reply at the end.
    known = {"streaming"} if flavour == "llm-api" else set()
    assert {check for check, (outcome, _) in rows.items() if outcome == "FAILED"} <= known


def test_it_answers_and_says_truly_why_it_stopped(server):
    whole = choice(server, temperature=0)
    assert ("Paris" in whole.message.content, whole.finish_reason) == (True, "stop")
    assert choice(server, temperature=0, max_tokens=3).finish_reason == "length"
    stopped = choice(server, temperature=0, stop="Paris").message.content
    assert stopped == whole.message.content.partition("Paris")[0]


def test_streamed_and_unstreamed_agree(server):
    fields = {"content": "Repeat: 鱻 🦜 two words", "temperature": 0, "max_tokens": 16}
    assert streamed_text(chat_chunks(server.chat(stream=True, **fields))) == (
        choice(server, **fields).message.content
    )


def test_sampling_varies_unless_it_is_seeded(server, flavour):
    def sample(**fields):
        return choice(
            server, "Tell a story.", temperature=1.5, max_tokens=12, **fields
        ).message.content

    assert sample() != sample()
    if (
        flavour in ("llm-api", "llmserve-tensorrt-llm")
        and server.chat(seed=1, max_tokens=1).is_error
    ):
        assert error_reply(server.chat(seed=1), 400).param == "seed"  # 1.2's sampler ignores it.
    else:
        assert sample(seed=1) == sample(seed=1)


def test_a_schema_is_enforced(server, flavour):
    if flavour == "llm-api":
        assert error_reply(server.chat(guided_choice=["a"]), 400).param == "guided_choice"
        return
    messages = [{"role": "user", "content": "Write a poem."}]
    reply = server.openai.chat.completions.parse(
        model="m", messages=messages, response_format=Mood, max_tokens=200, temperature=0
    )
    assert isinstance(reply.choices[0].message.parsed, Mood)
    assert choice(server, guided_choice=["a+(b)", "c d"]).message.content in ("a+(b)", "c d")
    assert choice(server, guided_regex="[0-9]{3}").message.content.isdigit()
    assert choice(server, guided_grammar='root ::= "x" | "y"').message.content in "xy"


@pytest.mark.parametrize("parallel", [False, True])
def test_a_required_call_is_made(server, flavour, parallel):
    parameters = {
        "type": "object",
        "properties": {"it": {"$ref": "#/$defs/it"}},
        "required": ["it"],
    }
    parameters["$defs"] = {"it": Mood.model_json_schema() | {"additionalProperties": False}}
    tools = [{"type": "function", "function": {"name": "note", "parameters": parameters}}]
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": parallel}
    if flavour == "llm-api":
        assert error_reply(server.chat(**fields), 400).param == "tool_choice"
        return
    call = choice(server, "I am glad.", max_tokens=100, temperature=0, **fields).message.tool_calls[
        0
    ]
    Mood.model_validate(json.loads(call.function.arguments)["it"])


def test_log_probabilities_cover_every_token_of_the_reply(server, flavour):
    if flavour == "llm-api":
        assert error_reply(server.chat(logprobs=True), 400).param == "logprobs"
        return
    scored = choice(server, logprobs=True, temperature=0)
    assert "".join(entry.token for entry in scored.logprobs.content) == scored.message.content
    assert all(entry.logprob <= 0 for entry in scored.logprobs.content)


def test_it_goes_on_serving_after_clients_leave(server):
    for _ in range(4):
        with server.stream("Tell a very long story.", max_tokens=900):
            pass
    eventually(lambda: server.metric("llmserve_requests_total", outcome="disconnected") > 0)
    assert choice(server, max_tokens=1).finish_reason == "length"

"""Runs `llmserve batch` against the real application over a toy model, on loopback."""

import email.utils
import json
import random
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import httpx
import pytest
from openai.types.chat import ChatCompletion
from typer.testing import CliRunner

from llmserve.batch.lines import Request, parse
from llmserve.batch.output import Output
from llmserve.batch.sender import Sender, Stopped
from llmserve.cli.main import app
from tests.e2e.harness import clean_environment, eventually
from tests.unit.faulty_server import Fault, FaultyServer, ToyModel


def line(custom_id, url="/v1/chat/completions", **fields):
    body = {"model": "toy", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 50}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body | fields})


@pytest.fixture(scope="module")
def server():
    with FaultyServer(None, keys=["key"]).running() as server:
        yield server


class Job:
    def __init__(self, server, folder):
        self.input, self.output = folder / "in.jsonl", folder / "in.results.jsonl"
        self.arguments = ["batch", str(self.input), "--url", server.url, "--api-key", "key"]
        self.received = []
        server.fault = Fault(request=self.received.append)

    def write(self, *lines):
        self.input.write_text("\n".join(lines) + "\n")

    def run(self, *flags, status=0):
        self.received.clear()
        result = CliRunner().invoke(app, [*self.arguments, *flags])
        assert result.exit_code == status, (result.output, result.exception)
        return result.output

    @property
    def results(self):
        return [json.loads(text) for text in self.output.read_bytes().splitlines()]

    @property
    def names(self):
        return sorted(result["custom_id"] for result in self.results)


@pytest.fixture
def job(server, tmp_path):
    return Job(server, tmp_path)


def test_results_have_openais_shape(job):
    job.write(line("good"), line("refused", temperature=-1), line("absent", model="none"))
    assert "1 succeeded and 2 failed" in job.run(status=3)
    results = {result["custom_id"]: result for result in job.results}
    for name, status in {"good": 200, "refused": 400, "absent": 404}.items():
        assert list(results[name]) == ["id", "custom_id", "response", "error"]
        assert list(response := results[name]["response"]) == ["status_code", "request_id", "body"]
        assert (response["status_code"], results[name]["error"]) == (status, None)
        assert response["request_id"]
    reply = ChatCompletion.model_validate(results["good"]["response"]["body"])
    assert reply.choices[0].message.content == ToyModel.answer
    assert results["refused"]["response"]["body"]["error"]["param"] == "temperature"


def test_each_bad_line_gets_its_own_error_once_and_is_not_sent(job):
    urls = ["http://127.0.0.1:1/v1/completions", "/admin/models", "/v1/completions/../../admin"]
    bad = [
        ("{", None, "invalid_json_line"),
        ("{", None, "invalid_json_line"),
        ('{"custom_id": "caf\udce9"}', None, "invalid_json_line"),
        ("[]", None, "invalid_request"),
        (line(7), None, "invalid_request"),
        (line("x").replace('"custom_id": "x", ', ""), None, "invalid_request"),
        (line("good"), None, "duplicate_custom_id"),
        (line("get").replace("POST", "GET"), "get", "invalid_request"),
        (line("stream", stream=True), "stream", "invalid_request"),
        *((line(url, url), url, "invalid_url") for url in urls),
    ]
    text = "\n".join([line("good"), *(text for text, _, _ in bad)])
    job.input.write_bytes(text.encode(errors="surrogateescape"))
    for sent in (1, 0):
        job.run(status=3)
        assert len(job.received) == sent
        errors = [result for result in job.results if not result["response"]]
        assert [(e["custom_id"], e["error"]["code"]) for e in errors] == [b[1:] for b in bad]
        assert errors[0]["error"]["message"].startswith("Line 2 ")


def test_a_file_saved_another_way_is_the_same_batch(job):
    job.write(line("a", user="\u2028"), line("b"))
    job.run()
    first = json.dumps(json.loads(line("b")), separators=(",", ":"))
    job.input.write_bytes(f"\ufeff{first}\r\n\r\n \r\n{line('a', user=chr(0x2028))}".encode())
    job.run()
    assert (job.received, job.names) == ([], ["a", "b"])


def test_a_file_that_is_no_batch_writes_nothing(job):
    job.input.write_text(line("a") + "\n" + line("b"), encoding="utf-16")
    assert "UTF-8" in job.run(status=1)
    assert not job.output.exists()


def test_a_killed_run_resumes_with_no_line_lost_or_doubled(job):
    names = [f"{number:02}" for number in range(40)]
    job.write(*(line(name, ignore_eos=True) for name in names))
    command = [sys.executable, "-m", "llmserve", *job.arguments, "--concurrency", "2"]
    with subprocess.Popen(command, env=clean_environment()) as process:
        try:
            eventually(lambda: job.output.exists() and job.output.read_bytes().count(b"\n") >= 2)
            process.send_signal(signal.SIGSTOP)
            assert "another run is writing" in job.run(status=1)
        finally:
            process.kill()
    before = job.output.read_bytes()
    assert before.count(b"\n") < len(names)
    job.run()
    assert job.names == names
    assert job.output.read_bytes().startswith(before[: before.rindex(b"\n")])


@pytest.mark.parametrize("kept", [1, 30, -1])
def test_a_torn_last_line_runs_again(job, kept):
    job.write(line("a"), line("b"))
    job.run()
    whole, last = job.output.read_bytes().splitlines(keepends=True)
    job.output.write_bytes(whole + last[:kept])
    job.run()
    assert (len(job.received), job.names) == (1, ["a", "b"])


def test_an_output_that_was_edited_by_hand_is_resumed(job):
    job.write(line("a"), line("b"))
    job.run()
    job.output.write_text("\r\n" + json.dumps(job.results[0]))
    job.run()
    assert (len(job.received), job.names) == (1, ["a", "b"])


def test_mended_and_new_lines_run_but_an_answered_line_may_not_change(job):
    job.write(line("a"), "{", line("c", temperature=-1))
    job.run(status=3)
    job.write(line("new"), line("a"), line("b"), line("c"))
    job.run()
    assert (len(job.received), job.names) == (3, ["a", "b", "c", "new"])
    before = job.output.read_bytes()
    job.write(line("new"), line("a", seed=1), line("b"), line("c"))
    assert "'a' has changed" in job.run(status=1)
    assert job.output.read_bytes() == before


def test_an_input_that_changes_during_the_run_is_reported(job, server):
    job.write(line("a"))
    server.fault = Fault(request=lambda _: job.write(line("a")))
    assert "changed during the run" in job.run(status=1)


def test_failures_are_sent_again_only_on_request(job, server):
    job.write(line("a"), line("b", seed=1))
    server.fault, usual = Fault(lambda b: "seed" in b and b.update(model="none")), server.fault
    job.run(status=3)
    server.fault = usual
    job.run(status=3)
    job.run("--retry-failed")
    assert (len(job.received), job.names) == (1, ["a", "b"])


def test_the_lock_outlasts_a_rewrite(job):
    job.write(line("a"), "{")
    job.run(status=3)
    output = Output(job.output)
    output.resume({result["id"] for result in job.results}, retry_failed=True)
    assert job.names == ["a"]
    assert "another run is writing" in job.run(status=1)
    output.close()


def test_another_file_is_never_overwritten(job):
    job.input.write_text(line("a"))
    assert "is not a batch result" in job.run("--output", str(job.input), status=1)
    assert job.input.read_text() == line("a")


def test_a_wrong_key_or_url_stops_the_run_with_no_results(job, server):
    job.write(*map(line, "abc"))
    assert "refused the API key" in job.run("--api-key", "wrong", status=1)
    assert "check --url" in job.run("--url", f"{server.url}/elsewhere", status=1)
    assert job.results == []
    job.run()
    assert job.names == ["a", "b", "c"]


def test_any_damaged_line_yields_one_outcome():
    numbers, text = random.Random(0), line("a", stream=False)
    for _ in range(2000):
        at = numbers.randrange(len(text))
        junk = numbers.choice(['"', "\\ud800", "\udcff", "\0", "[" * 5000, "}", "1e999", ""])
        assert len(list(parse([text[:at] + junk + text[at + numbers.randrange(3) :]]))) == 1


class Script:
    """Answers with each reply in turn and then repeats the last, on a clock that sleeping moves."""

    def __init__(self, monkeypatch):
        self.requests, self.pauses = [], []

        async def sleep(seconds):
            self.pauses.append(seconds)

        clock = SimpleNamespace(time=time.time, monotonic=lambda: 1 + sum(self.pauses))
        monkeypatch.setattr("llmserve.batch.sender.time", clock)
        monkeypatch.setattr("llmserve.batch.sender.asyncio", SimpleNamespace(sleep=sleep))

    async def send(self, *replies, ready=503):
        def answer(request):
            if request.method == "GET":
                return httpx.Response(ready)
            self.requests.append(request)
            reply = replies[min(len(self.requests), len(replies)) - 1]
            if isinstance(reply, Exception):
                raise reply
            return reply

        http = httpx.AsyncClient(transport=httpx.MockTransport(answer), base_url="http://test")
        return await Sender(http, 300, print).send(Request("id", "a", "/v1/completions", b"{}"))


@pytest.fixture
def script(monkeypatch):
    return Script(monkeypatch)


async def test_passing_faults_are_retried_at_low_priority_when_the_server_asks(script):
    date = email.utils.formatdate(time.time() + 60, usegmt=True)
    result = await script.send(
        httpx.Response(429, headers={"retry-after": "20"}),
        httpx.Response(503, headers={"retry-after": date}),
        httpx.ReadError("reset"),
        httpx.ConnectError("refused"),
        httpx.Response(200, content=b'{\n"n": 1234567890123456789012.10\n}'),
    )
    assert bytes(result.response.body) == b'{"n":1234567890123456789012.10}'
    assert 20 < script.pauses[0] < 21
    assert 55 < script.pauses[1] < 62
    assert [request.headers["x-priority"] for request in script.requests] == ["1000"] * 5


@pytest.mark.parametrize(
    ("replies", "ready", "waited"),
    [
        ([httpx.Response(503)], 503, 300),
        ([httpx.Response(503), httpx.ConnectError("refused")], 503, 300),
        ([httpx.Response(429)], 200, 300),
        ([httpx.Response(429, headers={"retry-after": "3600"})], 200, 0),
        ([httpx.Response(503, headers={"retry-after": "3600"})], 200, 0),
        ([httpx.Response(403, json={})], 403, 0),
        ([httpx.ConnectError("refused")], 503, 0),
        ([httpx.Response(307, headers={"location": "http://other/"}, json={})], 200, 0),
        ([httpx.Response(200, text="<html>")], 200, 0),
    ],
)
async def test_a_server_that_can_take_no_line_stops_the_run(script, replies, ready, waited):
    with pytest.raises(Stopped):
        await script.send(*replies, ready=ready)
    assert sum(script.pauses) == pytest.approx(waited)
    assert len(script.requests) < 30


async def test_a_line_that_keeps_failing_on_a_ready_server_gets_its_error(script):
    result = await script.send(httpx.Response(503, json={"error": {}}), ready=200)
    assert result.response.status_code == 503

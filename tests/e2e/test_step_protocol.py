"""Runs the step protocol through a real Triton, on the synthetic engine."""

import asyncio
import contextlib
import itertools
import json
import random

import numpy as np
import psutil
import pytest
import pytest_asyncio
import tritonclient.grpc.aio as plain_client
from transformers import PreTrainedTokenizerFast

from llmserve.backends.steps import StepBackend
from llmserve.metrics.sources import Scraper, Source, http_reader, socket_sources
from llmserve.protocol.messages import Start, StartBatch
from llmserve.protocol.tasks import Generate, Sampling
from llmserve.triton.base import ModelVersion
from llmserve.triton.client import TritonClient
from llmserve.triton.errors import TritonError
from llmserve.triton.installation import install_bundled
from llmserve.triton.launch import Launch
from llmserve.triton.process import TritonProcess, scratch_dir
from llmserve.worker.staging import stage_backends
from llmserve.worker.wire import MODEL_CHANGED
from tests.e2e.harness import MODEL, alive, write_model
from tests.replies import total

TEXT = " ".join(f"é{number}" for number in range(40))
SCRIPT = PreTrainedTokenizerFast.from_pretrained(MODEL).encode(TEXT)
ENDLESS = 8000

pytestmark = pytest.mark.asyncio(loop_scope="module")


class Triton:
    def __init__(self, client, scraper, launch):
        self.client, self.scraper = client, scraper
        self.address, self.repository = launch.grpc_target, launch.repository

    async def metric(self, name, **labels):
        return total(await self.scraper.scrape(), name, **labels)

    async def until(self, name, value, **labels):
        await until(lambda: self.metric(name, **labels), value)

    @contextlib.asynccontextmanager
    async def frontend(self, model):
        async with contextlib.aclosing(TritonClient(self.address)) as client:
            with contextlib.closing(
                await StepBackend.connect(client, ModelVersion(model))
            ) as backend:
                yield backend


async def until(read, value):
    async with asyncio.timeout(15):
        while await read() != value:  # noqa: ASYNC110 (the state is another process's)
            await asyncio.sleep(0.05)


class Generation:
    def __init__(self, backend, length):
        self.length, self.tokens, self.last = length, [], asyncio.Future()
        request = Generate([1], length, Sampling(ignore_eos=True))
        self.cancel = backend.start(request, self._receive)

    def _receive(self, delta):
        self.tokens += delta.tokens
        if delta.is_last:
            self.last.set_result(delta)

    async def check(self):
        assert (await asyncio.wait_for(self.last, 60)).finish == "length"
        assert self.tokens == list(itertools.islice(itertools.cycle(SCRIPT), self.length))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def triton():
    installation = install_bundled()
    with scratch_dir() as scratch:
        for name in ("one", "two"):
            arguments = {"model": MODEL, "text": TEXT, "step_ms": 5}
            write_model(scratch / "models" / name, arguments, "synthetic", None)
        config = scratch / "models/two/config.pbtxt"
        config.write_text(config.read_text().replace("count: 1", "count: 2"))
        launch = Launch(scratch / "models", scratch / "backends", scratch)
        stage_backends(
            launch.backends_dir,
            installation.backends_dir,
            scratch,
            stub_only=installation.environment,
        )
        async with (
            TritonProcess(installation, launch).run() as client,
            http_reader(launch.metrics_socket) as metrics,
        ):
            await asyncio.gather(client.load("one"), client.load("two"))
            scraper = Scraper(
                lambda: [*socket_sources("engines", scratch), Source("triton", metrics)]
            )
            yield Triton(client, scraper, launch)
            assert await client.is_live()


@pytest.mark.parametrize(("model", "requests"), [("one", 2), ("two", 70)])
async def test_tasks_cross_triton_together_unless_it_has_to_spread_them(
    triton, monkeypatch, model, requests
):
    async with triton.frontend(model) as backend:
        sent, send = [], backend._send
        monkeypatch.setattr(backend, "_send", lambda *call: (sent.append(call[1]), send(*call)))
        generations = [Generation(backend, 1 + number % 5) for number in range(70)]
        await asyncio.gather(*(generation.check() for generation in generations))
        assert sum(isinstance(call, Start | StartBatch) for call in sent) == requests


async def test_a_task_that_cannot_be_sent_gives_no_other_the_wrong_reply(triton):
    async with triton.frontend("one") as backend:
        generations = [Generation(backend, 1)]
        with pytest.raises(OverflowError):
            Generation(backend, 2**64)
        generations += [Generation(backend, length) for length in (2, 3)]
        await asyncio.gather(*(generation.check() for generation in generations))


async def test_a_refused_batch_fails_each_of_its_tasks(triton):
    async with triton.frontend("one") as backend:
        backend._checksum += 1
        generations = [Generation(backend, 1) for _ in range(3)]
        lasts = await asyncio.wait_for(asyncio.gather(*(each.last for each in generations)), 60)
        assert [last.failure.message for last in lasts] == [MODEL_CHANGED] * 3


async def test_one_triton_response_carries_a_whole_step(triton, monkeypatch):
    async with triton.frontend("one") as backend:
        responses, receive = [], backend._receive
        monkeypatch.setattr(backend, "_receive", lambda r: (responses.append(r), receive(r)))
        generations = [Generation(backend, 200) for _ in range(50)]
        for generation in generations:
            await generation.check()
    assert 200 <= len(responses) < 50 * 200 / 10


@pytest.mark.parametrize("victim", range(4))
async def test_cancelling_any_one_request_leaves_the_others_whole(triton, victim):
    async with triton.frontend("one") as backend:
        generations = [Generation(backend, ENDLESS if i == victim else 150) for i in range(4)]
        await triton.until("vllm:num_requests_running", 4)
        cancelled = generations.pop(victim)
        cancelled.cancel()
        received = len(cancelled.tokens)
        for generation in generations:
            await generation.check()
        await triton.until("vllm:num_requests_running", 0)
    assert len(cancelled.tokens) == received


async def test_a_frontend_that_dies_takes_only_its_own_generations(triton):
    async with triton.frontend("one") as survivor:
        staying = Generation(survivor, 700)
        async with triton.frontend("one") as dying:
            lost = [Generation(dying, ENDLESS) for _ in range(3)]
            await triton.until("vllm:num_requests_running", 4)
            dying.fail_all("It has died.")  # This cancels its streams, and sends no abort.
        assert [generation.last.result().failure.kind for generation in lost] == ["unavailable"] * 3
        await staying.check()
        await triton.until("vllm:num_requests_running", 0)


async def test_a_frontend_that_stops_lets_triton_end_its_streams(triton):
    async with triton.frontend("one") as backend:
        unfinished = Generation(backend, ENDLESS)
        await Generation(backend, 3).check()
        streams = list(backend._readers)
    assert unfinished.last.result().failure.kind == "unavailable"
    assert {(await stream._call.code()).name for stream in streams} == {"OK"}
    await triton.until("vllm:num_requests_running", 0)


async def test_each_engine_is_told_which_instance_it_is(triton):
    commands = [process.cmdline() for process in alive(psutil.Process().children(recursive=True))]
    launches = [json.loads(command[-1]) for command in commands if "llmserve.worker" in command]
    ours = [one for one in launches if one["repository"].startswith(str(triton.repository))]
    found = sorted((launch["model"], launch["position"], launch["gpu"]) for launch in ours)
    assert found == [("one", 0, None), ("two", 0, None), ("two", 1, None)]


async def test_an_abort_finds_its_instance(triton):
    async with triton.frontend("two") as backend:
        backend._watchdog.cancel()  # Without its repeats, each abort gets one chance.
        generations = [Generation(backend, ENDLESS) for _ in range(12)]
        await triton.until("vllm:num_requests_running", 12)
        for instance in ("two_0_0", "two_0_1"):
            assert await triton.metric("vllm:num_requests_running", model_instance=instance) > 0
        for generation in random.Random(1).sample(generations, 12):
            generation.cancel()
        await triton.until("vllm:num_requests_running", 0)


async def test_two_frontends_and_two_instances_under_stress(triton):
    """Finishes, aborts, cancellation polls and stream changes all race each other."""
    chance = random.Random(0)

    async def client(backend):
        for _ in range(40):
            if chance.random() < 0.3:
                generation = Generation(backend, ENDLESS)
                await asyncio.sleep(chance.choice([0, 0, 0.005, 0.05]))
                generation.cancel()
            else:
                await Generation(backend, chance.randint(1, 30)).check()

    async with triton.frontend("two") as first, triton.frontend("two") as second:
        await asyncio.gather(*(client(backend) for backend in (first, second) for _ in range(24)))
        await triton.until("vllm:num_requests_running", 0)


async def test_an_unload_after_traffic_then_a_load(triton):
    async def state():
        return next(row.state for row in await triton.client.index() if row.name == "one")

    async with triton.frontend("one") as backend:
        await Generation(backend, 20).check()
        draining = Generation(backend, 300)
        await triton.until("vllm:num_requests_running", 1)
        await triton.client.unload("one")
        await draining.check()
        await until(state, "UNAVAILABLE")
        assert await triton.metric("vllm:generation_tokens_total", model="one") == 0
        assert not await backend.is_ready()
        assert (await Generation(backend, 5).last).failure.kind == "unavailable"

        await triton.client.load("one")
        await Generation(backend, 20).check()


async def stock_call(triton, parameters, **flags):
    """Makes a request as a client of Triton's stock vLLM backend would."""
    values = {"text_input": "Hé ", "sampling_parameters": json.dumps(parameters), **flags}
    inputs = []
    for name, value in values.items():
        is_text = isinstance(value, str)
        inputs.append(plain_client.InferInput(name, [1], "BYTES" if is_text else "BOOL"))
        inputs[-1].set_data_from_numpy(np.array([value], np.object_ if is_text else bool))

    async def requests():
        yield {"model_name": "one", "inputs": inputs}

    async with plain_client.InferenceServerClient(triton.address) as client:
        return [error or result async for result, error in client.stream_infer(requests())]


async def test_a_plain_triton_client_gets_the_stock_tensors(triton):
    (whole,) = await stock_call(triton, {"stop": " é2"}, return_num_input_tokens=True)
    assert whole.as_numpy("text_output")[0].decode() == "Hé é0 é1"
    assert whole.as_numpy("num_input_tokens").tolist() == [3]

    flags = {"stream": True, "return_finish_reason": True, "return_num_output_tokens": True}
    streamed = await stock_call(triton, {"max_tokens": 4}, **flags)
    assert b"".join(result.as_numpy("text_output")[0] for result in streamed).decode() == "é0 é1"
    assert [result.as_numpy("finish_reason")[0] for result in streamed] == [b"None"] * 3 + [
        b"length"
    ]
    assert [result.as_numpy("num_output_tokens")[0] for result in streamed] == [1] * 4


async def test_a_slow_stock_grammar_holds_up_no_other_request(triton):
    names = [f"p{number}" for number in range(20_000)]  # These take seconds to compile.
    schema = {"type": "object", "properties": {name: {} for name in names}, "required": names}
    async with triton.frontend("one") as backend:
        constraint = {"structured_outputs": json.dumps({"json": schema})}
        slow = asyncio.create_task(stock_call(triton, constraint))
        await Generation(backend, 150).check()
        assert not slow.done()
        slow.cancel()


@pytest.mark.parametrize(
    ("parameters", "named"),
    [
        ({"best_of": 2}, "best_of"),
        ({"temperature": -1}, "temperature"),
        ({"top_k": 2**31}, "top_k"),
        ({"logit_bias": {"1": 2}}, "logit_bias"),
        ({"logprobs": 1}, "logprobs"),
        ({"min_tokens": 17}, "min_tokens"),
        ({"structured_outputs": '{"json_object": true}', "stop": "x"}, "stop"),
        ({"structured_outputs": '{"regex": "("}'}, "structured_outputs"),
        ({"structured_outputs": '{"choice": []}'}, "exactly one"),
        ({"structured_outputs": '{"json": {"type": "nothing"}}'}, "cannot be enforced"),
    ],
)
async def test_a_stock_parameter_that_cannot_be_honoured_is_named(triton, parameters, named):
    (error,) = await stock_call(triton, parameters)
    assert named in error.message()


async def test_a_file_that_goes_while_triton_lists_the_repository_does_not_fail_the_index(triton):
    # To Triton, a broken link is an entry that it has listed and cannot find.
    entry = triton.repository / ".draft"
    entry.symlink_to("gone")
    with pytest.raises(TritonError, match=r"failed to stat file .*\.draft"):
        await triton.client.index()
    asyncio.get_running_loop().call_later(0.1, entry.unlink)
    assert {row.name for row in await triton.client.index()} == {"one", "two"}

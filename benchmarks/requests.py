"""Measures what a request costs, and how much a heavy one delays the others."""

import asyncio
import contextlib
import itertools
import random
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial

import uvloop

from benchmarks import servers
from benchmarks.floor import STEP_SECONDS
from benchmarks.load import Body, Traffic, burst, chat, connect, encode, sustained
from benchmarks.report import Bench, percentile, ratios
from benchmarks.servers import Running
from tests.e2e.harness import KEY, LLMSERVE

_INSTANT = encode(chat(max_tokens=16))
_WORDS = (  # noqa: SIM905
    "the harbour lights came on one by one while a ferry turned slowly toward the island and"
    " passengers, who had waited since morning, counted 12 gulls over its wake"
).split()


def prose(words: int, seed: int) -> str:
    return " ".join(random.Random(seed).choices(_WORDS, k=words))


def _rate(server: Running, request: bytes = _INSTANT) -> float:
    start = time.monotonic()
    traffic = uvloop.run(burst(server.url, lambda _: request, 32, 80))
    return len(traffic.durations) / (time.monotonic() - start)


def _latency(server: Running, request: bytes = _INSTANT) -> float:
    traffic = uvloop.run(burst(server.url, lambda _: request, 1, 400))
    return statistics.median(traffic.durations) * 1000


def unstreamed(bench: Bench) -> None:
    with (
        servers.synthetic_repository(m={"step_ms": 0}) as repository,
        contextlib.ExitStack() as stack,
    ):
        starts = {"llmserve": servers.llmserve("--model-repository", repository)}
        if bench.stock:
            starts["stock frontend"] = servers.stock(bench.stock, repository)
        frontends = {name: stack.enter_context(start) for name, start in starts.items()}
        rates = bench.in_turns({name: partial(_rate, s) for name, s in frontends.items()})
        times = bench.in_turns({name: partial(_latency, s) for name, s in frontends.items()})
    for name in frontends:
        bench.show(f"Unstreamed requests per second, 32 clients: {name}", rates[name])
    if bench.stock:
        bench.show("llmserve ÷ stock frontend", ratios(*rates.values()), at_least=1)
    for name in frontends:
        limit = 3 if name == "llmserve" else None
        bench.show(f"One client's latency: {name}, ms", times[name], at_most=limit)


def storing(bench: Bench) -> None:
    body = {"model": "m", "input": "Tell me a story.", "max_output_tokens": 16}
    requests = {
        "stored": encode(body, "/v1/responses"),
        "`store: false`": encode(body | {"store": False}, "/v1/responses"),
        "chat": _INSTANT,
    }
    with (
        servers.synthetic_repository(m={"step_ms": 0}) as repository,
        servers.llmserve("--model-repository", repository) as server,
    ):
        rates = bench.in_turns({name: partial(_rate, server, r) for name, r in requests.items()})
        times = bench.in_turns({name: partial(_latency, server, r) for name, r in requests.items()})
    measures = {"Requests per second, 32 clients": rates, "One client's latency, ms": times}
    for what, samples in measures.items():
        for name in requests:
            bench.show(f"{what}: {name}", samples[name])
        for a, b in itertools.combinations(requests, 2):
            bench.show(f"{what}: {a} ÷ {b}", ratios(samples[a], samples[b]))


def interference(bench: Bench) -> None:
    seeds = itertools.count()  # Each request is new, so no cache can serve it.

    def long_prompt() -> Body:
        return chat(prose(92_000, next(seeds)), max_tokens=1)

    def large_schema() -> Body:
        seed = next(seeds)
        fields = {
            f"field_{seed}_{n}": {"type": "string", "description": prose(180, n)}
            for n in range(1000)
        }
        schema = {"name": "s", "schema": {"type": "object", "properties": fields}}
        return chat(max_tokens=1, response_format={"type": "json_schema", "json_schema": schema})

    async def gap(make: Callable[[], Body]) -> float:
        """Returns the other streams' p99 gap while the heavy request is in the server."""
        request = encode(make())
        streaming = chat(stream=True, max_tokens=200, ignore_eos=True)
        async with (
            sustained(server.url, streaming, 64, ramp=0.5) as traffic,
            connect(server.url, Traffic()) as client,
        ):
            traffic.reset()
            await client.ask(request)
            await asyncio.sleep(STEP_SECONDS * 2)
            return percentile(traffic.gaps, 99) / STEP_SECONDS

    model = {"text": "{}", "max_model_len": 500_000}
    with (
        servers.synthetic_repository(m=model) as repository,
        servers.llmserve("--model-repository", repository) as server,
    ):
        for what, make in (("100,000-token prompt", long_prompt), ("1 MB schema", large_schema)):
            gaps = [uvloop.run(gap(make)) for _ in range(bench.rounds)]
            bench.show(f"Others' p99 gap beside a {what}, in steps", gaps, at_most=2)


def scraping(bench: Bench) -> None:
    async def gap() -> float:
        request = f"GET /metrics HTTP/1.1\r\nauthorization: Bearer {KEY}\r\n\r\n".encode()
        async with (
            sustained(server.url, chat(stream=True), 64) as traffic,
            connect(server.url, Traffic()) as client,
        ):
            for _ in range(20):
                await client.ask(request)
                await asyncio.sleep(0.1)
            return percentile(traffic.gaps, 99) / STEP_SECONDS

    with (
        servers.synthetic_repository(m={}) as repository,
        servers.llmserve("--model-repository", repository) as server,
    ):
        gaps = [uvloop.run(gap()) for _ in range(bench.rounds)]
    bench.show("Streams' p99 gap under ten scrapes a second, in steps", gaps, at_most=2)


def memory(bench: Bench) -> None:
    def megabytes() -> float:
        return float(server.process.memory_info().rss / 1e6)

    def total_megabytes() -> float:
        return float(sum(process.memory_info().rss for process in server.family()) / 1e6)

    async def streaming() -> float:
        body = chat(model="paced", stream=True, max_tokens=200)
        async with sustained(server.url, body, 512, ramp=4):
            return megabytes()

    def send(count: int) -> None:
        uvloop.run(burst(server.url, lambda _: _INSTANT, 25, count // 25))

    with (
        servers.synthetic_repository(m={"step_ms": 0}, paced={}) as repository,
        servers.llmserve("--model-repository", repository) as server,
    ):
        bench.show("The frontend with 512 streams, MB", [uvloop.run(streaming())], at_most=300)
        send(10_000)
        before = megabytes(), total_megabytes()
        send(100_000)
        bench.show("After 100,000 requests ÷ before", [megabytes() / before[0]], at_most=1.05)
        bench.show("The same, for all processes", [total_megabytes() / before[1]], at_most=1.05)


def help_text(bench: Bench) -> None:
    def seconds() -> float:
        start = time.monotonic()
        subprocess.run([LLMSERVE, "--help"], check=True, capture_output=True)
        return time.monotonic() - start

    bench.show("`llmserve --help`, s", [seconds() for _ in range(bench.rounds)], at_most=0.3)

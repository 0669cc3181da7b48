"""Measures how soon a crash is reported, what overload costs, and the prefix cache hit rate."""

import asyncio
import contextlib
import random
import tempfile
import time
from pathlib import Path

import httpx
import uvloop

from benchmarks import servers
from benchmarks.engines import VLLM, VLLM_ON_A_CPU
from benchmarks.floor import STEP_SECONDS
from benchmarks.load import Traffic, chat, connect, encode, sustained
from benchmarks.report import Bench, percentile
from benchmarks.requests import prose
from benchmarks.servers import Running
from tests.e2e.crowd import Crowd
from tests.e2e.harness import MODEL, alive, eventually, free_port, write_model
from tests.replies import total

_PROCESSES = {"engine": "llmserve.worker", "stub": "backend_stub", "Triton": "bin/tritonserver"}


def faults(bench: Bench) -> None:
    """Kills each process of a replica whose frontend is separate, and so sees only gRPC."""
    port = free_port()
    with (
        servers.synthetic_repository(m={}) as repository,
        servers.replica(
            repository, port, "--model-control-mode=explicit", "--load-model=m"
        ) as replica,
        servers.llmserve("--triton-url", f"127.0.0.1:{port}") as server,
    ):
        for part, word in _PROCESSES.items():
            reported = []
            for _ in range(min(bench.rounds, 3)):
                with Crowd(server, 64) as crowd:
                    commands = ((p, p.cmdline()) for p in alive(replica.family()))
                    victim = next(
                        p for p, c in commands if word in " ".join(c[:4]) and "-S" not in c
                    )
                    victim.kill()
                    killed = time.monotonic()
                reported.append(max(ending.at for ending in crowd.endings) - killed)
                eventually(lambda: _works(server), 90)
                time.sleep(2)
            bench.show(f"From killing the {part} to the last of 64 errors, s", reported, at_most=2)


def overload(bench: Bench) -> None:
    async def poll(traffic: Traffic) -> None:
        request = encode(chat(max_tokens=1))
        async with connect(server.url, traffic) as client:
            while True:
                with contextlib.suppress(RuntimeError):
                    await client.ask(request)
                await asyncio.sleep(0.1)

    async def gap() -> float:
        async with sustained(server.url, chat(stream=True), 64) as traffic:
            rejected = [asyncio.create_task(poll(Traffic())) for _ in range(100)]
            await asyncio.sleep(3)
            for task in rejected:
                task.cancel()
            return percentile(traffic.gaps, 99) / STEP_SECONDS

    limits = ("--max-concurrent-requests", 64, "--max-queued-requests", 16)
    with (
        servers.synthetic_repository(m={}) as repository,
        servers.llmserve("--model-repository", repository, *limits) as server,
    ):
        gaps = [uvloop.run(gap()) for _ in range(bench.rounds)]
    bench.show("Admitted streams' p99 gap while 100 clients get 429s, in steps", gaps, at_most=2)


def prefixes(bench: Bench) -> None:
    """Compares routing policies by vLLM's own count of prefix cache hits."""
    if not bench.vllm_python:
        print("| Prefix hit rate | not measured: give --vllm-python | |")
        return

    async def converse(url: str, seed: int) -> None:
        messages: list[dict[str, str]] = []
        async with connect(url, Traffic()) as client:
            for turn in range(4):
                messages.append({"role": "user", "content": prose(130, seed * 10 + turn)})
                await asyncio.sleep(random.Random(seed + turn).random())
                await client.ask(encode(chat(max_tokens=2) | {"messages": messages}))
                messages.append({"role": "assistant", "content": "I see."})

    async def conversations(url: str, seeds: range) -> None:
        await asyncio.gather(*(converse(url, seed) for seed in seeds))

    def counts() -> list[float]:
        texts = [httpx.get(f"{replica.url}/metrics").text for replica in replicas]
        names = ("vllm:prefix_cache_hits_total", "vllm:prefix_cache_queries_total")
        return [sum(total(text, name) for text in texts) for name in names]

    ports, rates = [free_port(), free_port()], {}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        write_model(
            Path(folder, "m"), {"model": MODEL, **VLLM}, "vllm", str(bench.vllm_python.absolute())
        )
        replicas = [
            stack.enter_context(servers.replica(Path(folder), port, env=VLLM_ON_A_CPU))
            for port in ports
        ]
        urls = [f"--triton-url=127.0.0.1:{port}" for port in ports]
        for first_seed, routing in ((0, "prefix"), (1000, "round-robin")):
            with servers.llmserve(*urls, "--routing", routing) as server:
                before = counts()
                uvloop.run(conversations(server.url, range(first_seed, first_seed + 7)))
                hits, queries = (now - was for now, was in zip(counts(), before, strict=True))
            rates[routing] = hits / queries
            bench.show(f"Prefix hit rate on two vLLM replicas: {routing}", [rates[routing]])
    bench.show("prefix ÷ round-robin", [rates["prefix"] / rates["round-robin"]])


def _works(server: Running) -> bool:
    with Crowd(server, 1, max_tokens=1) as crowd:
        pass
    return bool(crowd.endings[0].is_complete)

"""Measures how much the heaviest and the most awkward requests delay other clients."""

import asyncio
import base64
import io
import itertools
import statistics
from collections.abc import Callable

import uvloop
from PIL import Image

from benchmarks import servers
from benchmarks.floor import STEP_SECONDS
from benchmarks.load import Body, Traffic, chat, connect, encode, sustained
from benchmarks.report import Bench, percentile
from benchmarks.requests import prose
from benchmarks.servers import Running
from tests.e2e.harness import MODEL, write_model

_REAL_MODELS = {
    "real": MODEL,
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "vision": "HuggingFaceTB/SmolVLM-256M-Instruct",
}
_ENDLESS = 'A B\nA: /a+/\nB: "ab"'
# A request that would run for longer than this is abandoned.
_MAX_SECONDS = 12
_STREAMING = chat(stream=True, max_tokens=200, ignore_eos=True)


def _grammar(grammar: str) -> bytes:
    return encode(chat(model="real", max_tokens=8, guided_grammar=grammar))


def _wide_schema(seed: int) -> bytes:
    fields = {f"p{seed}_{n}": {"type": "null"} for n in range(60_000)}
    schema = {"name": "s", "schema": {"type": "object", "properties": fields}}
    return encode(
        chat(max_tokens=1, response_format={"type": "json_schema", "json_schema": schema})
    )


def _image() -> bytes:
    Image.new("RGB", (1024, 1024)).save(file := io.BytesIO(), "PNG", compress_level=0)
    url = {"url": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()}
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": url}]}]
    return encode(chat(model="vision", n=128, max_tokens=1) | {"messages": messages})


def _embeddings(count: int, seed: int) -> bytes:
    inputs = [prose(40, seed + n) for n in range(count)]
    return encode({"model": "embedder", "input": inputs}, "/v1/embeddings")


def _beams(seed: int) -> bytes:
    body = {"model": "real", "prompt": prose(8, seed), "beam_width": 32, "max_tokens": 6}
    return encode(body, "/v1/completions")


# Each function takes a seed, so that no cache can serve it, and returns requests to send at once.
_INPUTS: dict[str, Callable[[int], list[bytes]]] = {
    "four grammars that force bytes for ever": lambda _: [_grammar(f"start: {_ENDLESS}")] * 4,
    "one that does so later": lambda _: [_grammar(f'start: ("yes " | "no ") {_ENDLESS}')],
    "five grammars that never end": lambda _: [_grammar('root ::= "a" root')] * 5,
    "four schemas of 60,000 properties": lambda seed: [
        _wide_schema(4 * seed + n) for n in range(4)
    ],
    "a refused chat of 60 MiB": lambda _: [encode(chat("word " * 12 * 2**20))],
    "a choice among 20,000": lambda seed: [
        encode(chat(guided_choice=["{}", *(f"{seed} {n}" for n in range(20_000))]))
    ],
    "a 3 MiB image with n = 128": lambda _: [_image()],
    "2,048 embedding inputs": lambda seed: [_embeddings(2048, seed)],
    "a beam search of width 32": lambda seed: [_beams(seed)],
}


def isolation(bench: Bench) -> None:
    seeds = itertools.count()
    with servers.synthetic_repository(m={"text": "{}"}) as repository:
        for name, model in _REAL_MODELS.items():
            write_model(repository / name, {"model": model, "dtype": "float32"}, "transformers")
        with servers.llmserve(
            "--model-repository", repository, env={"OMP_NUM_THREADS": "1"}
        ) as server:
            for what, make in _INPUTS.items():
                gaps = [uvloop.run(_gap(server, make(next(seeds)))) for _ in range(bench.rounds)]
                bench.show(f"Others' p99 gap beside {what}, in steps", gaps, at_most=2)

            def tool(seed: int) -> Body:
                return chat(
                    max_tokens=1, tools=[{"type": "function", "function": {"name": f"f{seed}"}}]
                )

            for what, small, heavy in [
                (
                    "a new tool",
                    lambda seed: encode(tool(seed)),
                    "four schemas of 60,000 properties",
                ),
                ("one embedding", lambda seed: _embeddings(1, seed), "2,048 embedding inputs"),
            ]:
                trials = (
                    (small(next(seeds)), _INPUTS[heavy](next(seeds))) for _ in range(bench.rounds)
                )
                waits = [uvloop.run(_wait(server, *trial)) for trial in trials]
                bench.show(f"A request for {what} beside {heavy}, s", waits)


async def _send_all(server: Running, requests: list[bytes]) -> None:
    async def send(request: bytes) -> None:
        async with connect(server.url, Traffic()) as client:
            client.may_fail = True
            await client.ask(request)

    sending = [asyncio.create_task(send(request)) for request in requests]
    try:
        await asyncio.wait(sending, timeout=_MAX_SECONDS)
    finally:
        for task in sending:
            task.cancel()


async def _gap(server: Running, requests: list[bytes]) -> float:
    async with sustained(server.url, _STREAMING, 64, ramp=0.5) as traffic:
        await _send_all(server, requests)
        await asyncio.sleep(STEP_SECONDS * 2)
        return percentile(traffic.gaps, 99) / STEP_SECONDS


async def _wait(server: Running, small: bytes, heavy: list[bytes]) -> float:
    load, traffic = asyncio.create_task(_send_all(server, heavy)), Traffic()
    await asyncio.sleep(1)
    async with connect(server.url, traffic) as client:
        await client.ask(small)
    load.cancel()
    return statistics.mean(traffic.durations)

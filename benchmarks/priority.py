"""Measures an interactive key's time to first token while batch traffic fills the server."""

import asyncio
import random

import uvloop

from benchmarks import servers
from benchmarks.floor import STEP_SECONDS
from benchmarks.load import Traffic, chat, connect, encode, sustained
from benchmarks.report import Bench, percentile
from tests.e2e.harness import KEY

_ENGINE_SLOTS, _BATCH_CLIENTS, _BATCH_TOKENS = 64, 192, 100
_SAMPLES = 25
_URGENT_KEY = "sk-4f1c"
_BATCH = chat(stream=True, max_tokens=_BATCH_TOKENS)
_INTERACTIVE = encode(chat(stream=True, max_tokens=1)).replace(KEY.encode(), _URGENT_KEY.encode())


def priority(bench: Bench) -> None:
    with servers.synthetic_repository(m={"max_num_seqs": _ENGINE_SLOTS}) as repository:
        keys = repository / ".keys"
        keys.write_text(f"{KEY} name=batch priority=10\n{_URGENT_KEY} name=chat\n")
        for queue, admitted, target in (
            ("llmserve's", _ENGINE_SLOTS, 2),
            ("the engine's", 1024, None),
        ):
            limits = "--max-concurrent-requests", admitted, "--max-queued-requests", 1024
            flags = "--model-repository", repository, "--api-key-file", keys, *limits
            with servers.llmserve(*flags) as server:
                ratios = [uvloop.run(_slowdown(server.url)) for _ in range(bench.rounds)]
            what = f"An urgent key's p95 time to first token ÷ idle, with a batch in {queue} queue"
            bench.show(what, ratios, at_most=target)


async def _slowdown(url: str) -> float:
    idle = await _first_token_p95(url)
    # The ramp lasts as long as a reply, so that the batch's requests end at an even pace.
    async with sustained(url, _BATCH, _BATCH_CLIENTS, ramp=_BATCH_TOKENS * STEP_SECONDS):
        return await _first_token_p95(url) / idle


async def _first_token_p95(url: str) -> float:
    traffic = Traffic()
    async with connect(url, traffic) as client:
        for _ in range(_SAMPLES):
            await asyncio.sleep(random.random() * STEP_SECONDS)  # Or each would follow a step.
            await client.ask(_INTERACTIVE)
    return percentile(traffic.first_events, 95)

"""Compares reranking on the transformers engine with sentence-transformers' `CrossEncoder`."""

import random
import time
from collections.abc import Callable
from functools import partial

import httpx

from benchmarks import servers
from benchmarks.report import Bench, ratios
from benchmarks.requests import prose
from tests.e2e.harness import KEY

_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
_QUERY = "How many people live in Berlin?"


def rerank(bench: Bench) -> None:
    from sentence_transformers import CrossEncoder

    lengths = random.Random(0)
    documents = [prose(lengths.randint(10, 120), seed) for seed in range(100)]
    original = CrossEncoder(_MODEL, device="cpu")
    with (
        servers.llmserve(_MODEL, "--engine", "transformers") as server,
        httpx.Client(headers={"authorization": f"Bearer {KEY}"}, timeout=120) as http,
    ):

        def served() -> None:
            body = {"query": _QUERY, "documents": documents}
            http.post(f"{server.url}/v1/rerank", json=body).raise_for_status()

        runs = {"llmserve": served, "`CrossEncoder`": partial(original.rank, _QUERY, documents)}
        for run in runs.values():
            run()
        seconds = bench.in_turns({name: partial(_seconds, run) for name, run in runs.items()})
    for name, samples in seconds.items():
        bench.show(f"Seconds to rerank 100 documents of 10 to 120 words: {name}", samples)
    bench.show("llmserve ÷ `CrossEncoder`", ratios(*seconds.values()), at_most=1.3)


def _seconds(run: Callable[[], object]) -> float:
    start = time.monotonic()
    run()
    return time.monotonic() - start

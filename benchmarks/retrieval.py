"""Compares constrained and filtered beam search, and times a catalogue of a million items."""

import asyncio
import csv
import multiprocessing
import random
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import httpx
import psutil
import uvloop

from benchmarks import servers
from benchmarks.load import Traffic, connect, encode, sustained
from benchmarks.report import Bench, percentile, ratios
from llmserve.backends.cards import card_from_files
from llmserve.repository.profile import Profile
from llmserve.retrieval.catalogue_file import read_catalogue
from llmserve.retrieval.item_index import ItemIndex
from llmserve.tokenization.vocabulary import Vocabulary
from tests.e2e.harness import KEY, MODEL, llmserve

_WIDTH = 32


def confinement(bench: Bench) -> None:
    from examples.retrieval import train

    def ask(path: str, **fields: object) -> tuple[dict, float]:
        start = time.monotonic()
        body = {"model": "m", "prompt": prompt, "beam_width": _WIDTH, **fields}
        return client.post(path, json=body).raise_for_status().json(), time.monotonic() - start

    async def gap(*, beside_a_search: bool) -> float:
        streaming = {"model": "m", "prompt": "1", "max_tokens": 200, "ignore_eos": True}
        search = encode(
            {"model": "m", "prompt": prompt, "partition": "north", "beam_width": 128},
            "/v1/retrieve",
        )
        async with (
            sustained(
                server.url, streaming | {"stream": True}, 4, path="/v1/completions"
            ) as traffic,
            connect(server.url, Traffic()) as searcher,
        ):
            await (searcher.ask(search) if beside_a_search else asyncio.sleep(1))
            return percentile(traffic.gaps, 99) * 1000

    with tempfile.TemporaryDirectory() as name:
        train.main(folder := Path(name))
        where = ("--name", "m", "--model-repository", folder / "models")
        llmserve(
            "package",
            "transformers",
            folder / "weights",
            *where,
            "--catalog",
            folder / "catalog.csv",
        )
        rows = zip(*read_catalogue(folder / "catalog.csv"), strict=True)
        in_partition = {semantic_id for semantic_id, _, partition in rows if partition == "north"}
        valid, seconds = {"confined": [], "filtered": []}, {"confined": [], "filtered": []}
        with servers.llmserve(*where[2:]) as server:
            client = httpx.Client(base_url=server.url, headers={"authorization": f"Bearer {KEY}"})
            for seed in range(4 * bench.rounds):
                prompt = " ".join(map(train.format_id, train.basket(random.Random(seed), 3))) + ">"
                reply, took = ask("/v1/retrieve", partition="north")
                valid["confined"].append(len(reply["data"]))
                seconds["confined"].append(took)
                reply, took = ask("/v1/completions", n=_WIDTH, length_penalty=0, max_tokens=6)
                valid["filtered"].append(
                    len(in_partition & {choice["text"] for choice in reply["choices"]})
                )
                seconds["filtered"].append(took)
            gaps = bench.in_turns(
                {b: lambda b=b: uvloop.run(gap(beside_a_search=b)) for b in (False, True)}
            )
    for how, counts in valid.items():
        bench.show(f"Valid items at width {_WIDTH}: {how}", counts)
    bench.show("Latency, confined, ms", [took * 1000 for took in seconds["confined"]])
    bench.show("Latency, confined ÷ filtered", ratios(*seconds.values()))
    bench.show("Streams' p99 gap alone, ms", gaps[False])
    bench.show("Streams' p99 gap beside a search of width 128, ms", gaps[True])


def catalogue(bench: Bench) -> None:
    def measured(items: int) -> tuple[float, float, float]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            return fresh.submit(_load, Path(folder, str(items))).result()

    with tempfile.TemporaryDirectory() as folder:
        for items in (1000, 10**6):
            rng = random.Random(0)
            with Path(folder, str(items)).open("w", newline="") as file:
                rows = csv.writer(file)
                rows.writerow(["semantic_id", "item_id", "partition"])
                for n in range(items):
                    semantic_id = "_".join(str(rng.randrange(256)) for _ in range(4))
                    rows.writerow([semantic_id, f"item-{n:08}", f"retailer-{n % 20}"])
        small, large = ([measured(n) for _ in range(min(3, bench.rounds))] for n in (1000, 10**6))
    seconds, megabytes, lookups = zip(*large, strict=True)
    bench.show("Loading a million items, s", seconds, at_most=10)
    bench.show("Its peak memory, MB", megabytes, at_most=500)
    bench.show("Looking an ID up among them, µs", [took * 1e6 for took in lookups])
    bench.show("The same ÷ among a thousand", ratios(lookups, (run[2] for run in small)))


def _load(path: Path) -> tuple[float, float, float]:
    vocabulary = Vocabulary(card_from_files(Profile(names=["m"], tokenizer=MODEL), "none"))
    vocabulary.llguidance_tokenizer  # noqa: B018 (a served model has built it already)
    before, start = psutil.Process().memory_info().rss, time.monotonic()
    index = ItemIndex(vocabulary, *(rows := read_catalogue(path)))
    seconds = time.monotonic() - start
    peak = (
        int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 - before
    )
    lookups = []
    for row in random.Random(0).sample(range(len(index)), 1000):
        (tokens,), start = vocabulary.encode_batch([rows.semantic_ids[row]]), time.perf_counter()
        assert index.items(rows.partitions[row], tokens)
        lookups.append(time.perf_counter() - start)
    return seconds, peak / 1e6, statistics.median(lookups)

"""Measures what a streamed token costs, on the synthetic engine."""

import asyncio
import contextlib
import json
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import uvloop

from benchmarks import servers
from benchmarks.floor import STEP_SECONDS
from benchmarks.load import Body, burst, chat, encode, sustained
from benchmarks.report import Bench, ratios
from benchmarks.servers import Running
from tests.formats.families import source_of

_TOKENS = 200
_STREAMS = (32, 64, 96, 128, 256, 512, 768, 1024, 1536)
_MIN_PACE = 0.9
_PLAIN = chat(stream=True, max_tokens=_TOKENS)
_LONG = chat(stream=True, max_tokens=2 * _TOKENS)

_ROW = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
_SCHEMA = {"type": "object", "properties": {"people": {"type": "array", "items": _ROW}}}
_FILE_SCHEMA = {"type": "object", "properties": {"file": {"type": "string"}}}
_OUTPUT_FORMATS: dict[str, Body] = {
    "text": {},
    "JSON schema": {
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": _SCHEMA}}
    },
    **{
        name: {"tools": [{"type": "function", "function": {"name": "add", "parameters": schema}}]}
        for name, schema in [
            ("tool call", _SCHEMA),
            ("tagged array", _SCHEMA),
            ("tagged string", _FILE_SCHEMA),
        ]
    },
}


class Window(NamedTuple):
    microseconds_per_event: float
    share_of_pace: float


def watch(server: Running, streams: int, body: Body = _PLAIN) -> Window:
    """Measures for the length of a plain reply, so that each stream starts and ends once."""

    async def measure() -> Window:
        seconds = _TOKENS * STEP_SECONDS
        ramp = 1 if body is _LONG else seconds
        async with sustained(server.url, body, streams, ramp) as traffic:
            cpu, start = server.cpu_seconds(), time.monotonic()
            traffic.reset()
            await asyncio.sleep(seconds)
            events, steps = traffic.events, (time.monotonic() - start) / STEP_SECONDS
            cost = (server.cpu_seconds() - cpu) / events * 1e6
        return Window(cost, events / (streams * steps))

    window = uvloop.run(measure())
    _wait_until_idle(server)
    return window


def cost(bench: Bench) -> None:
    with _running_servers(bench) as running:
        trials = {name: partial(_cost, running[name], 256, _LONG) for name in ("llmserve", "floor")}
        # The rest cannot hold 256 streams, and overload would make them look worse than they are.
        trials |= {n: partial(_cost, s, 32, _LONG) for n, s in running.items() if n not in trials}
        costs = bench.in_turns(trials)
        whole = bench.in_turns({n: partial(_cost, running[n], 256) for n in ("llmserve", "floor")})
    for name, samples in costs.items():
        bench.show(f"CPU per event in mid-stream: {name}, µs", samples)
    for name, limit in (("floor", 1.5), ("per token", None), ("stock frontend", 0.1)):
        if name in costs:
            bench.show(f"llmserve ÷ {name}", ratios(costs["llmserve"], costs[name]), at_most=limit)
    bench.show(f"With a new request every {_TOKENS} tokens: llmserve, µs", whole["llmserve"])
    bench.show("The same ÷ floor", ratios(*whole.values()), at_most=1.5)


def capacity(bench: Bench) -> None:
    paces: dict[str, dict[int, float]] = {}
    with _running_servers(bench) as running:
        for name, server in running.items():
            pace = paces[name] = {}
            for streams in _STREAMS[4:] if name in ("llmserve", "floor") else _STREAMS:
                pace[streams] = watch(server, streams).share_of_pace
                if pace[streams] < _MIN_PACE:
                    break
            held = max((count for count, share in pace.items() if share >= _MIN_PACE), default=0)
            target = 512 if name == "llmserve" else None
            bench.show(f"Streams held at 90% of the pace: {name}", [held], at_least=target)
        shares = [watch(running["llmserve"], 512).share_of_pace for _ in range(bench.rounds)]
        bench.show("Share of the pace at 512 streams", shares, at_least=_MIN_PACE)
    if bench.plot:
        _draw(paces, bench.plot)


def structured(bench: Bench) -> None:
    with _replaying(rows=14, step_ms=20) as (server, bodies):
        costs = bench.in_turns({n: partial(_cost, server, 256, b) for n, b in bodies.items()})
    for name in list(_OUTPUT_FORMATS)[1:]:
        bench.show(f"CPU per event, {name} ÷ text", ratios(costs[name], costs["text"]), at_most=1.3)
    with (
        _replaying(rows=50, step_ms=1) as (short, bodies),
        _replaying(rows=400, step_ms=1) as (long, _),
    ):
        for name, body in list(bodies.items())[1:]:
            trials = {8: partial(_whole, short, body, 8), 1: partial(_whole, long, body, 1)}
            shorter, longer = bench.in_turns(trials).values()
            what = f"CPU per event, {name}: a reply 8 times as long ÷ a short one"
            bench.show(what, ratios(longer, shorter), at_most=1.1)


def _cost(server: Running, streams: int, body: Body = _PLAIN) -> float:
    return watch(server, streams, body).microseconds_per_event


def _whole(server: Running, body: Body, count: int) -> float:
    cpu, request = server.cpu_seconds(), encode(body)
    traffic = uvloop.run(burst(server.url, lambda _: request, 8, count))
    return (server.cpu_seconds() - cpu) / traffic.events


def _wait_until_idle(server: Running) -> None:
    """Waits for the server to go idle, as some go on generating for clients that have left."""
    for _ in range(200):
        before = server.cpu_seconds()
        time.sleep(0.3)
        if server.cpu_seconds() - before < 0.05:
            return


@contextlib.contextmanager
def _running_servers(bench: Bench) -> Iterator[dict[str, Running]]:
    with servers.synthetic_repository(m={}) as repository, contextlib.ExitStack() as stack:
        starts = {
            "llmserve": servers.llmserve("--model-repository", repository),
            "floor": servers.floor(),
            "per token": servers.per_token(repository),
        }
        if bench.stock:
            starts["stock frontend"] = servers.stock(bench.stock, repository)
        yield {name: stack.enter_context(start) for name, start in starts.items()}


@contextlib.contextmanager
def _replaying(rows: int, step_ms: int) -> Iterator[tuple[Running, dict[str, Body]]]:
    people = [{"name": "Ada Lovelace", "age": 36}] * rows
    value = json.dumps({"people": people})
    tagged = (
        "<tool_call>\n<function=add>\n<parameter={}>\n{}\n</parameter>\n</function>\n</tool_call>"
    )
    texts = {
        "text": value,
        "tool call": f'<tool_call>\n{{"name": "add", "arguments": {value}}}\n</tool_call>',
        "tagged array": tagged.format("people", json.dumps(people)),
        "tagged string": tagged.format("file", value),
    }
    names = {name: name.replace(" ", "-") for name in texts} | {"text": "m"}
    models = {names[name]: {"text": text, "step_ms": step_ms} for name, text in texts.items()}
    bodies = {
        name: chat(model=names.get(name, "m"), stream=True, **fields)
        for name, fields in _OUTPUT_FORMATS.items()
    }
    with servers.synthetic_repository(**models) as repository:
        (template := repository / "tagged.jinja").write_text(source_of("Qwen3-Coder"))
        profiles = {name: {"chat_template": str(template)} for name in models if "tagged" in name}
        environment = {"LLMSERVE_PROFILES": json.dumps(profiles)}
        with servers.llmserve("--model-repository", repository, env=environment) as server:
            yield server, bodies


def _draw(paces: dict[str, dict[int, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(_STREAMS, [n / STEP_SECONDS for n in _STREAMS], ":", c="grey", label="the engine")
    for name, pace in paces.items():
        rates = [streams * share / STEP_SECONDS for streams, share in pace.items()]
        axes.plot(list(pace), rates, "o-", markersize=4, label=name)
    axes.set(xlabel="Streams", ylabel="Events delivered per second", xlim=0, ylim=0)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})

"""Measures what more frontend processes and replicas gain, and what one core of each can carry."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import psutil
import uvloop

from benchmarks import paced, servers
from benchmarks.engines import VLLM_ON_A_CPU
from benchmarks.load import burst, chat, encode
from benchmarks.pace import INSTANT_TOKENS, STEP_SECONDS
from benchmarks.report import Bench, ratios
from benchmarks.servers import Running
from benchmarks.streaming import watch
from tests.e2e.harness import free_port, write_model

_OVERLOAD_STREAMS, _SIZING_STREAMS = 2048, 512
_INSTANT = encode(chat(max_tokens=INSTANT_TOKENS))


def scaling(bench: Bench) -> None:
    python = bench.vllm_python
    assert python, "give --vllm-python"
    with contextlib.ExitStack() as stack:
        (first, replica), (second, _) = (stack.enter_context(_replica(python)) for _ in range(2))
        layouts = {
            "1 worker": first,
            "2 workers": [*first, "--workers", 2],
            "2 replicas": first + second,
        }
        running = {
            name: stack.enter_context(servers.llmserve(*flags, "--max-concurrent-requests", 8192))
            for name, flags in layouts.items()
        }
        for what, measure in (
            ("Events a second", _event_rate),
            ("Requests a second", _request_rate),
        ):
            rates = bench.in_turns({name: partial(measure, s) for name, s in running.items()})
            bench.show(f"{what}, 1 worker and 1 replica", base := rates.pop("1 worker"))
            for name, samples in rates.items():
                bench.show(f"With {name} ÷ that", ratios(samples, base))
        rounds = [_per_core(running["1 worker"], replica) for _ in range(bench.rounds)]
    for part in rounds[0]:
        bench.show(f"Events a second for each core of {part}", [each[part] for each in rounds])


@contextlib.contextmanager
def _replica(python: Path) -> Iterator[tuple[list[object], Running]]:
    """Yields a replica on a paced core, and the flags with which a frontend connects to it."""
    core_port, grpc_port = free_port(), free_port()
    arguments = {"model": paced.MODEL, **paced.engine_arguments(core_port)}
    with tempfile.TemporaryDirectory() as folder, paced.core(python, core_port):
        write_model(Path(folder, "m"), arguments, "vllm", str(python))
        with servers.replica(Path(folder), grpc_port, env=VLLM_ON_A_CPU) as replica:
            yield ["--triton-url", f"127.0.0.1:{grpc_port}"], replica


def _event_rate(server: Running) -> float:
    return watch(server, _OVERLOAD_STREAMS).share_of_pace * _OVERLOAD_STREAMS / STEP_SECONDS


def _request_rate(server: Running) -> float:
    start = time.monotonic()
    traffic = uvloop.run(burst(server.url, lambda _: _INSTANT, 64, 40))
    return len(traffic.durations) / (time.monotonic() - start)


def _per_core(frontend: Running, replica: Running) -> dict[str, float]:
    engine = [p for p in replica.family() if "llmserve.worker" in p.cmdline()]
    parts: dict[str, list[psutil.Process]] = {
        "the frontend": frontend.family(),
        "the engine process": engine,
        "Triton and its stub": [p for p in replica.family() if p not in engine],
    }

    def cpu_seconds() -> dict[str, float]:
        return {name: sum(sum(p.cpu_times()[:2]) for p in part) for name, part in parts.items()}

    before = cpu_seconds()
    frontend_cost = watch(frontend, _SIZING_STREAMS).microseconds_per_event
    used = {name: seconds - before[name] for name, seconds in cpu_seconds().items()}
    return {name: 1e6 / frontend_cost * used["the frontend"] / used[name] for name in parts}

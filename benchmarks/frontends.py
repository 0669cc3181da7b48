"""Compares llmserve's vllm engine with vLLM's two frontends, on a core that keeps a GPU's pace."""

import contextlib
import itertools
import json
import statistics
import time
from bisect import bisect_left
from collections.abc import Callable, Mapping
from functools import partial

import httpx
import uvloop

from benchmarks import paced
from benchmarks.load import Body, burst, chat, encode
from benchmarks.pace import CALL_TOKENS, INSTANT_TOKENS
from benchmarks.report import Bench, ratios
from benchmarks.servers import Running
from benchmarks.streaming import watch
from tests.e2e.harness import KEY
from tests.replies import total

_STREAMS = (64, 96, 128, 192, 256, 384, 512, 768, 1024, 1280, 1536, 2048, 2560, 3072, 4096)
_MIN_PACE = 0.9
_INSTANT = encode(chat(max_tokens=INSTANT_TOKENS))
_LONG_TOKENS, _HISTORY_TURNS, _AGENT_TURNS = 6000, 50, 10

_seeds = itertools.count()


def frontends(bench: Bench) -> None:
    assert bench.vllm_python, "give --vllm-python"
    with contextlib.ExitStack() as stack:
        running, seconds = {}, {}
        for name in paced.NAMES:
            running[name] = stack.enter_context(paced.serving(name, bench.vllm_python))
            seconds[name] = [time.time() - running[name].process.create_time()]
            _check_replies(running[name])

        def compare(what: str, measure: Callable[[Running], float], limit: float | None) -> None:
            trials = {name: partial(measure, server) for name, server in running.items()}
            for trial in trials.values():  # This fills the caches that a running server has.
                trial()
            _show(bench, what, bench.in_turns(trials), limit)

        compare("CPU per event, 128 streams, µs", event_cost, 1.5)
        compare("CPU per unstreamed request, 32 clients, ms", request_cost, 3)
        compare("One client's latency, ms", latency, None)
        compare("Latency of a new 6,000-token prompt, ms", long_latency, 2)
        compare("An agent's turn, ms", agent_turn, None)
        _show(bench, "Start-up, s", seconds, None)
        _show(bench, "Memory (PSS), MB", {n: [s.megabytes()] for n, s in running.items()}, None)
        held = {name: streams_held(server) for name, server in running.items()}
    for name, count in held.items():
        bench.show(f"Streams held at 90% of the pace: {name}", [count])
    bench.show("llmserve ÷ vllm-rs", [held["llmserve"] / held["vllm-rs"]], at_least=0.5)
    bench.show("llmserve ÷ vllm serve", [held["llmserve"] / held["vllm serve"]], at_least=3)


def _show(bench: Bench, what: str, samples: Mapping[str, list[float]], limit: float | None) -> None:
    for name, values in samples.items():
        bench.show(f"{what}: {name}", values)
    ours, rust, python = (samples[name] for name in paced.NAMES)
    bench.show("llmserve ÷ vllm-rs", ratios(ours, rust), at_most=limit)
    bench.show("vllm serve ÷ llmserve", ratios(python, ours), at_least=limit and 3)


def event_cost(server: Running) -> float:
    return watch(server, 128).microseconds_per_event


def streams_held(server: Running) -> int:
    """Returns at most the last of `_STREAMS`. A count has two tries, as noise can spoil one."""

    def holds(streams: int) -> bool:
        return any(watch(server, streams).share_of_pace >= _MIN_PACE for _ in range(2))

    return (0, *_STREAMS)[bisect_left(_STREAMS, True, key=lambda n: not holds(n))]


def request_cost(server: Running) -> float:
    cpu = server.cpu_seconds()
    traffic = uvloop.run(burst(server.url, lambda _: _INSTANT, 32, 60))
    return (server.cpu_seconds() - cpu) / len(traffic.durations) * 1000


def latency(server: Running) -> float:
    return _median_ms(server, [_INSTANT] * 200)


def long_latency(server: Running) -> float:
    bodies = (
        chat(paced.text(_LONG_TOKENS, next(_seeds)), max_tokens=INSTANT_TOKENS) for _ in range(40)
    )
    return _median_ms(server, list(map(encode, bodies)))


def agent_turn(server: Running) -> float:
    """Times a streamed call, after a history of 30,000 tokens that grows by a turn each time."""
    first, *later = map(encode, _agent_requests())
    _median_ms(server, [first])
    return _median_ms(server, later)


def _agent_requests() -> list[Body]:
    messages: list[Body] = [{"role": "user", "content": paced.text(40, next(_seeds))}]
    requests, tools = [], list(map(_tool, range(20)))
    for turn in range(_HISTORY_TURNS + _AGENT_TURNS):
        function = {
            "name": f"tool_{turn % 20}",
            "arguments": f'{{"path": "{turn}.txt", "content": ""}}',
        }
        call = {"id": f"call_{turn}", "type": "function", "function": function}
        result = paced.text(508 if turn < _HISTORY_TURNS else 100, next(_seeds))
        messages = [
            *messages,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": result},
        ]
        requests.append(
            {
                "model": "m",
                "messages": messages,
                "tools": tools,
                "stream": True,
                "max_tokens": CALL_TOKENS,
            }
        )
    return requests[_HISTORY_TURNS - 1 :]


def _tool(number: int) -> Body:
    properties = {
        key: {"type": "string", "description": paced.text(8, 0)} for key in paced.ARGUMENTS
    }
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {
        "name": f"tool_{number}",
        "description": paced.text(30, number),
        "parameters": parameters,
    }
    return {"type": "function", "function": function}


def _median_ms(server: Running, requests: list[bytes]) -> float:
    traffic = uvloop.run(burst(server.url, requests.__getitem__, 1, len(requests)))
    return statistics.median(traffic.durations) * 1000


def _check_replies(server: Running) -> None:
    """Makes sure that a server does the work that it is timed on, and counts it in its metrics."""
    with httpx.Client(
        base_url=server.url, headers={"authorization": f"Bearer {KEY}"}, timeout=60
    ) as http:
        post = partial(http.post, "/v1/chat/completions")
        reply = post(json=_agent_requests()[0] | {"stream": False}).raise_for_status().json()
        (call,) = reply["choices"][0]["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == paced.ARGUMENTS
        assert 29_000 < reply["usage"]["prompt_tokens"] < 31_000, reply["usage"]
        usage = post(json=chat(paced.text(_LONG_TOKENS, 0), max_tokens=INSTANT_TOKENS)).json()[
            "usage"
        ]
        assert 5_900 < usage["prompt_tokens"] < 6_500, usage
        metrics = http.get("/metrics").text
    assert total(metrics, "vllm:prefix_cache_queries") == total(metrics, "vllm:prompt_tokens") > 0

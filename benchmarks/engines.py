"""Compares llmserve with `vllm serve` and with transformers' `generate`, on a real model."""

import itertools
import statistics
import time
from functools import partial

import uvloop

from benchmarks import servers
from benchmarks.load import burst, chat, encode
from benchmarks.report import Bench, ratios
from benchmarks.requests import prose
from benchmarks.servers import Running
from tests.e2e.harness import MODEL

_TOKENS = 48
_PROMPT_WORDS = 12
VLLM = {"dtype": "float32", "max_model_len": 2048, "enforce_eager": True}
VLLM_ON_A_CPU = {
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
}

_seeds = itertools.count()


def vllm(bench: Bench) -> None:
    if not bench.vllm_python:
        print("| vLLM | not measured: give --vllm-python | |")
        return
    ours = [MODEL, "--served-model-name", "m", "--engine", "vllm"]
    ours += ["--engine-python", str(bench.vllm_python)]
    ours += [f"--engine-arg={key}={value}".replace("True", "true") for key, value in VLLM.items()]
    # `vllm serve` runs this module, but first looks for a distribution that a CPU build lacks.
    theirs = [bench.vllm_python, "-m", "vllm.entrypoints.openai.api_server", "--model", MODEL]
    theirs += ["--served-model-name", "m", "--host", "127.0.0.1", "--port", "{port}"]
    theirs += [f"--{key}={value}".removesuffix("=True") for key, value in VLLM.items()]
    with (
        servers.llmserve(*ours, env=VLLM_ON_A_CPU) as llmserve,
        servers.running(theirs, "/health", VLLM_ON_A_CPU) as vllm_serve,
    ):
        for server in (llmserve, vllm_serve):
            _rate(server, 8)
        for clients in (1, 8, 32):
            for what, measure, target in (
                ("tokens/s", _rate, {"at_least": 0.97}),
                ("time to first token", _first_token, {"at_most": 1.05}),
            ):
                trials = {s.url: partial(measure, s, clients) for s in (llmserve, vllm_serve)}
                mine, other = bench.in_turns(trials).values()
                if measure is _rate:
                    bench.show(f"vLLM at {clients}: tokens/s", mine)
                name = f"vLLM at {clients}: {what} ÷ `vllm serve`'s"
                bench.show(name, ratios(mine, other), **target)


def transformers(bench: Bench) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def plain() -> float:
        messages, start = chat(prose(_PROMPT_WORDS, next(_seeds)))["messages"], time.monotonic()
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        model.generate(**inputs, min_new_tokens=_TOKENS, max_new_tokens=_TOKENS, do_sample=False)
        return _TOKENS / (time.monotonic() - start)

    with servers.llmserve(MODEL, "--served-model-name", "m", "--engine", "transformers") as server:
        _rate(server, 1), plain()
        trials = {0: plain, 1: partial(_rate, server, 1), 32: partial(_rate, server, 32)}
        rates = bench.in_turns(trials)
    bench.show("transformers at 1: tokens/s", rates[1])
    bench.show("transformers at 1 ÷ `generate`", ratios(rates[1], rates[0]), at_least=0.8)
    bench.show("transformers at 32 ÷ at 1", ratios(rates[32], rates[1]), at_least=5)


def _request(tokens: int, _: int) -> bytes:
    fields = {"stream": True, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
    return encode(chat(prose(_PROMPT_WORDS, next(_seeds)), **fields))


def _rate(server: Running, clients: int) -> float:
    start = time.monotonic()
    uvloop.run(burst(server.url, partial(_request, _TOKENS), clients))
    return clients * _TOKENS / (time.monotonic() - start)


def _first_token(server: Running, clients: int) -> float:
    """Times a whole one-token reply, because `vllm serve`'s first event holds no token."""
    bursts = [
        uvloop.run(burst(server.url, partial(_request, 1), clients))
        for _ in range(max(1, 8 // clients))
    ]
    return statistics.median(seconds for traffic in bursts for seconds in traffic.durations)

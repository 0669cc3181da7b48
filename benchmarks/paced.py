"""Starts llmserve, `vllm serve` and vLLM's Rust frontend, each on a paced core of its own."""

import contextlib
import itertools
import json
import random
import subprocess
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from benchmarks import servers
from benchmarks.engines import VLLM_ON_A_CPU
from benchmarks.pace import CONTEXT
from benchmarks.servers import Running
from tests.e2e.harness import KEY, LLMSERVE, free_port

MODEL = "ibm-granite/granite-4.0-350m"
NAMES = ("llmserve", "vllm-rs", "vllm serve")
ARGUMENTS = {"path": "src/harbour.py", "content": "print('the ferry turned slowly')\n" * 12}
_CALL = f"<tool_call>\n{json.dumps({'name': 'tool_0', 'arguments': ARGUMENTS})}\n</tool_call>"


@contextlib.contextmanager
def serving(name: str, python: Path, *flags: object) -> Iterator[Running]:
    """All three get the same flags, as far as they have them."""
    port = free_port()
    start: list[Any] = {
        "llmserve": [
            LLMSERVE,
            "serve",
            "--engine-python",
            python,
            "--max-concurrent-requests",
            8192,
            MODEL,
        ],
        "vllm-rs": [python.with_name("vllm-rs"), "serve", MODEL],
        # `vllm serve` runs this module, but first looks for a distribution that a CPU build lacks.
        "vllm serve": [python, "-m", "vllm.entrypoints.openai.api_server", "--model", MODEL],
    }[name]
    shared = [
        *("--served-model-name", "m", "--host", "127.0.0.1", "--port", "{port}", "--api-key", KEY),
        *("--tool-call-parser", "hermes", *["--enable-auto-tool-choice"] * (name != "vllm-rs")),
        *(f"--{key.replace('_', '-')}={value}" for key, value in engine_arguments(port).items()),
    ]
    with (
        core(python, port),
        servers.running([*start, *shared, *flags], "/health", VLLM_ON_A_CPU) as server,
    ):
        yield server


def engine_arguments(core_port: int) -> dict[str, object]:
    return {
        "max_model_len": CONTEXT,
        "data_parallel_size": 1,
        "data_parallel_size_local": 0,
        "data_parallel_address": "127.0.0.1",
        "data_parallel_rpc_port": core_port,
    }


def text(tokens: int, seed: int) -> str:
    """Returns words of one token each, which follow Zipf's law as a language's do."""
    words, weights = _words()
    return "".join(random.Random(seed).choices(words, cum_weights=weights, k=tokens))


@cache
def _words() -> tuple[list[str], list[float]]:
    pieces = _tokenizer().convert_ids_to_tokens(range(100_000))
    words = [f" {p[1:]}" for p in pieces if p[0] == "Ġ" and p[1:].isascii() and p[1:].isalpha()]
    return words, list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))


@cache
def _tokenizer() -> Any:
    return AutoTokenizer.from_pretrained(MODEL)


@contextlib.contextmanager
def core(python: Path, port: int) -> Iterator[None]:
    tokenizer = _tokenizer()
    filler = tokenizer.encode(" the quick brown fox jumps over a dog")
    call = [*tokenizer.encode(_CALL), tokenizer.eos_token_id]
    command = [python, "-m", "benchmarks.paced_core", str(port), str(filler), str(call)]
    with subprocess.Popen(command, cwd=Path(__file__).parents[1]) as process:
        try:
            yield
        finally:
            process.kill()

"""Starts the servers under test on loopback ports, and measures their processes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil

from tests.e2e.harness import (
    KEY,
    LLMSERVE,
    MODEL,
    clean_environment,
    eventually,
    free_port,
    write_model,
)


class Running(NamedTuple):
    url: str
    process: psutil.Process

    def family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def cpu_seconds(self) -> float:
        """Returns the CPU time of the frontend, Triton, its stubs and the engines."""
        return sum(sum(process.cpu_times()[:2]) for process in self.family())

    def megabytes(self) -> float:
        """Returns their memory, in which each shared page counts once."""
        return sum(process.memory_full_info().pss for process in self.family()) / 1e6


@contextlib.contextmanager
def running(
    command: Sequence[object], ready: str = "/health/ready", env: Mapping[str, str] = {}
) -> Iterator[Running]:
    """Runs a server until the block ends. `{port}` in the command becomes a free port."""
    port = str(free_port())
    url, words = f"http://127.0.0.1:{port}", [str(w).replace("{port}", port) for w in command]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            words, stdout=log, stderr=log, env=clean_environment() | env, start_new_session=True
        )

        def answers() -> bool:
            if process.poll() is not None:
                log.seek(0)
                raise RuntimeError(f"{words[0]} exited:\n{log.read()[-3000:]}")
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(url + ready).is_success
            return False

        try:
            eventually(answers, 600)
            yield Running(url, psutil.Process(process.pid))
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def llmserve(*arguments: object, env: Mapping[str, str] = {}) -> Any:
    return running([LLMSERVE, "serve", "--port", "{port}", "--api-key", KEY, *arguments], env=env)


def replica(repository: Path, port: int, *arguments: object, env: Mapping[str, str] = {}) -> Any:
    ports = ("--grpc-port", port, "--metrics-port", "{port}")
    return running(
        [LLMSERVE, "triton", "--model-repository", repository, *ports, *arguments], env=env
    )


def floor() -> Any:
    return running([sys.executable, "-m", "benchmarks.floor", "{port}"])


@contextlib.contextmanager
def synthetic_repository(**models: dict[str, Any]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        for name, arguments in models.items():
            write_model(Path(folder, name), {"model": MODEL, **arguments}, "synthetic")
        yield Path(folder)


def per_token(repository: Path) -> Any:
    """Runs llmserve on the stock vLLM backend's tensors, at one Triton response a token."""
    profiles = json.dumps({"m": {"use_text_input": True}})
    return llmserve("--model-repository", repository, env={"LLMSERVE_PROFILES": profiles})


def stock(command: Sequence[str], repository: Path) -> Any:
    return running([word.replace("{repository}", str(repository)) for word in command])

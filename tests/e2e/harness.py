"""Runs `llmserve serve` as a user does: as a real process on a loopback port."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
import psutil
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tests.replies import total

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYNTHETIC = (MODEL, "--engine", "synthetic", "--served-model-name", "m")
LLMSERVE = str(Path(sys.executable).with_name("llmserve"))
KEY = "test-key"


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return result


def alive(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if is_alive(process)]


def write_model(folder, arguments, engine, engine_python=None):
    """Writes a model's files directly, as `llmserve package` refuses some that the tests need."""
    parameters = {"engine": engine} | ({"engine_python": engine_python} if engine_python else {})
    config = ModelConfig(
        backend="llmserve",
        instance_group=[{"count": 1, "kind": "KIND_MODEL"}],
        parameters={key: {"string_value": value} for key, value in parameters.items()},
    )
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(str(config))
    (folder / "1/model.json").write_text(json.dumps(arguments))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def clean_environment():
    return {k: v for k, v in os.environ.items() if not k.startswith(("LLMSERVE_", "TRITON_"))}


def llmserve(*arguments, status=0):
    command = [LLMSERVE, *map(str, arguments)]
    result = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


class Server:
    command = ("serve", "--port", "0", "--api-key", KEY)
    ready = r" at (http://\S+)/v[12]\n(?s:.*)  curl .*\n"

    def __init__(self, *arguments, executable=LLMSERVE, env=None, cwd=None):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed on exit)
        self.process = subprocess.Popen(
            [executable, *self.command, *map(str, arguments)],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=clean_environment() | (env or {}),
            cwd=cwd,
            start_new_session=True,
        )

    @property
    def output(self):
        return os.pread(self._log.fileno(), 1 << 22, 0).decode(errors="replace")

    def __enter__(self):
        try:
            eventually(lambda: re.search(self.ready, self.output) or self.process.poll(), 600)
            assert self.process.poll() is None, self.output
        except BaseException:
            self.__exit__()
            raise
        self.url = re.search(self.ready, self.output)[1]
        headers = {"authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=180)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
            print(self.output)
            self._log.close()

    def failure(self):
        """Waits for the server to fail at start-up, and returns its last line of output."""
        try:
            assert self.process.wait(300) == 1, self.output
            assert "Traceback" not in self.output
            return self.output.splitlines()[-1]
        finally:
            self.__exit__()

    def ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def find(self, word):
        """Returns the oldest descendant that has `word` in its command line."""
        # The process that supervises Triton, which runs with -S, repeats Triton's command line.
        return next(
            process
            for process in alive(self.descendants())
            if word in " ".join(process.cmdline()) and "-S" not in process.cmdline()
        )

    def part_of(self, model, word, version=1):
        """Returns the model's stub or engine process, whichever has `word` in its command line."""
        marks = (f"/{model}/{version}/", f'"model": "{model}", "version": "{version}"')
        commands = ((process, " ".join(process.cmdline())) for process in alive(self.descendants()))
        return next(p for p, line in commands if word in line and any(m in line for m in marks))

    def leftovers(self):
        """Returns a function that lists the server's processes and files that still exist."""
        processes = self.descendants()
        scratch = Path(next(p.cmdline() for p in processes if "-S" in p.cmdline())[4])
        files = [scratch, *Path("/dev/shm").glob(f"{scratch.name}*")]
        assert len(files) > 1
        assert len(processes) >= 4
        return lambda: alive(processes) + [file for file in files if file.exists()]

    def is_ready(self):
        return self.http.get("/health/ready").is_success

    def metric(self, name, **labels):
        return total(self.http.get("/metrics").raise_for_status().text, name, **labels)

    def chat(self, content="Hi", **fields):
        return self.http.post("/v1/chat/completions", json=chat_body(content, **fields))

    def stream(self, content="Hi", **fields):
        body = chat_body(content, stream=True, **fields)
        return self.http.stream("POST", "/v1/chat/completions", json=body)


class Replica(Server):
    command = ("triton", "--metrics-port", "0")
    ready = r"--triton-metrics-url (http://\S+)/metrics\n"


def chat_body(content, **fields):
    return {"model": "m", "messages": [{"role": "user", "content": content}]} | fields

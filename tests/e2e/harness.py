"""`llmserve serve` as a user runs it: a real process on a loopback port."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
import psutil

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


class Server:
    def __init__(self, *arguments, executable=LLMSERVE, env=None, cwd=None):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed on exit)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("LLMSERVE_")}
        self.process = subprocess.Popen(
            [executable, "serve", "--port", "0", "--api-key", KEY, *map(str, arguments)],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=inherited | (env or {}),
            cwd=cwd,
            start_new_session=True,
        )

    @property
    def output(self):
        return os.pread(self._log.fileno(), 1 << 22, 0).decode(errors="replace")

    def __enter__(self):
        try:
            eventually(lambda: "  curl " in self.output or self.process.poll() is not None, 600)
            assert self.process.poll() is None, self.output
        except BaseException:
            self.__exit__()
            raise
        self.url = re.search(r" at (http://\S+)/v1\n", self.output)[1]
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
        """The last line of a start that fails."""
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
        """The oldest descendant with this word in its command, the keeper aside."""
        return next(
            process
            for process in self.descendants()
            if word in " ".join(process.cmdline()) and "-S" not in process.cmdline()
        )

    def metric(self, name, **labels):
        return total(self.http.get("/metrics").raise_for_status().text, name, **labels)

    def chat(self, content="Hi", **fields):
        return self.http.post("/v1/chat/completions", json=chat_body(content, **fields))

    def stream(self, content="Hi", **fields):
        body = chat_body(content, stream=True, **fields)
        return self.http.stream("POST", "/v1/chat/completions", json=body)


def chat_body(content, **fields):
    return {"model": "m", "messages": [{"role": "user", "content": content}]} | fields

"""Running one version of llmserve, released or present, as a command or as a server."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import httpx

from tests.e2e.harness import clean_environment, eventually

HERE = Path(__file__).parent


class Result(NamedTuple):
    status: int
    output: str


def loopback_address(number):
    """Returns an address that is this test run's own, so that the default ports are free on it."""
    return f"127.{os.getpid() // 256 % 254 + 1}.{os.getpid() % 256}.{number}"


REPLICA_HOSTS = {"released": loopback_address(2), "present": loopback_address(3)}


class Version:
    def __init__(self, source):
        self.source = source
        self._environment = clean_environment() | {
            "PYTHONPATH": str(source),
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
        }

    def __enter__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._commands = self._start(HERE / "run_commands.py", **pipes)
        return self

    def __exit__(self, *_):
        self._commands.communicate()

    def _start(self, *arguments, env=None, **options):
        command = [sys.executable, "-P", *map(str, arguments)]
        return subprocess.Popen(command, env=self._environment | as_text(env), **options)

    def python(self, *arguments):
        process = self._start(*arguments, stdout=subprocess.PIPE, text=True)
        output, _ = process.communicate()
        assert process.returncode == 0
        return output

    def attempt(self, *arguments, env=None):
        command = json.dumps([list(map(str, arguments)), as_text(env)])
        print(command, file=self._commands.stdin, flush=True)
        reply = self._commands.stdout.readline()
        assert reply, f"this command did not end: {command}"
        return Result(*json.loads(reply))

    def run(self, *arguments, env=None):
        status, output = self.attempt(*arguments, env=env)
        assert status == 0, output
        return output

    @contextlib.contextmanager
    def server(self, url, *arguments, env=None):
        """Starts a server that is to listen at `url`, and does not wait for it."""
        with tempfile.TemporaryFile() as log, httpx.Client(base_url=url, timeout=120) as http:
            process = self._start("-m", "llmserve", *arguments, env=env, stdout=log, stderr=log)
            server = Server(url, process, log, http)
            try:
                yield server
            finally:
                process.terminate()
                try:
                    process.wait(60)
                finally:
                    process.kill()
                    print(server.output)


class Server(NamedTuple):
    url: str
    process: subprocess.Popen
    log: object
    http: httpx.Client

    @property
    def output(self):
        return os.pread(self.log.fileno(), 1 << 22, 0).decode(errors="replace")

    def wait_until_ready(self):
        def is_ready():
            assert self.process.poll() is None, self.output
            with contextlib.suppress(httpx.ConnectError):
                return self.http.get("/health/ready").is_success

        eventually(is_ready, 600)


def as_text(variables):
    return {name: str(value) for name, value in (variables or {}).items()}

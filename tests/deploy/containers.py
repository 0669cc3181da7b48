"""Runs a container's llmserve command as a local process, on loopback and the synthetic engine."""

import contextlib
import subprocess
from pathlib import Path

import httpx

from llmserve.runtime.settings import ReplicaSettings, Settings
from tests.e2e.harness import (
    MODEL,
    Server,
    chat_body,
    clean_environment,
    eventually,
    free_port,
    write_model,
)

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
TOOLS = ROOT / ".venv-deploy/bin"

_PORTS = {
    "serve": (Settings, ["port"]),
    "triton": (ReplicaSettings, ["grpc_port", "metrics_port"]),
}


def tool(name, *arguments, env=None, status=0):
    assert (TOOLS / name).exists(), "run scripts/test-deploy, which installs the tools"
    command, env = [TOOLS / name, *map(str, arguments)], clean_environment() | (env or {})
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stderr if status else result.stdout


def synthetic_repository(folder):
    write_model(folder / "m", {"model": MODEL, "step_ms": 1}, "synthetic")
    return folder


def moved(text, places):
    """Replaces the path or address that starts `text`, or a flag's value, with its local one."""
    flag, equals, value = text.partition("=") if text.startswith("--") else ("", "", text)
    for old in sorted(places, key=len, reverse=True):
        if value == old or value.startswith(f"{old}/"):
            return f"{flag}{equals}{places[old]}{value.removeprefix(old)}"
    return text


class Container(Server):
    """`ports` maps each port that the command would have opened to the one that it has."""

    command = ()

    def __init__(self, arguments, places, env=None):
        assert any(word.endswith("0.0.0.0") for word in arguments), "nothing could reach it"
        places = {"0.0.0.0": "127.0.0.1"} | places
        arguments = [moved(word, places) for word in arguments]
        env = {name: moved(value, places) for name, value in (env or {}).items()}
        for word in [*arguments, *env.values()]:
            assert not word.endswith(":8001"), f"{word} has no stand-in"
        settings, names = _PORTS[arguments[0]]
        self.ports = {}
        for name in names:
            flag = f"--{name.replace('_', '-')}"
            assert not any(word.startswith(flag) for word in arguments)
            self.ports[settings.model_fields[name].default] = port = free_port()
            arguments.append(f"{flag}={port}")
        super().__init__(*arguments, env=env)

    def __enter__(self):
        return self

    def address(self, port):
        return f"127.0.0.1:{self.ports[port]}"

    def get(self, port, path, key=None):
        return httpx.get(f"http://{self.address(port)}{path}", headers=_bearer(key), timeout=20)

    def wait_for(self, port, path):
        def answers():
            assert self.process.poll() is None, self.output
            with contextlib.suppress(httpx.TransportError):
                return self.get(port, path).status_code == 200

        eventually(answers, 180)

    def post(self, path, body, key=None):
        url = f"http://{self.address(9000)}{path}"
        return httpx.post(url, json=body, headers=_bearer(key), timeout=60)

    def generate(self, key=None, model="m"):
        return self.post("/v1/chat/completions", chat_body("Hi", model=model, max_tokens=2), key)


def _bearer(key):
    return {"authorization": f"Bearer {key}"} if key else {}

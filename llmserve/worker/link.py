"""Starts and stops one engine process for the relay, using only the standard library."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from llmserve.worker import wire
from llmserve.worker.placement import Instance, instance_count
from llmserve.worker.wire import Kind

PULSE_SUFFIX = ".pulse"
"""A stub keeps touching a file with its process id and this suffix, in the sockets' folder."""
_BACKEND_DIR = Path(__file__).parents[2]
_EXIT_SECONDS = 5
# An engine says that it is alive several times a second, however busy it is.
_FROZEN_SECONDS = 15


class EngineNotLoaded(Exception):
    pass


class EngineLink:
    def __init__(self, args: dict[str, str]) -> None:
        """Starts the engine, given the `args` that Triton passes to a model's `initialize`."""
        self._host = json.loads((_BACKEND_DIR / "host.json").read_bytes())
        self._socket, engine_end = socket.socketpair()
        with engine_end:
            self._process = self._start(args, engine_end)
        self._has_timed_out = False
        self.pulse_file = Path(self._host["sockets_dir"], f"{os.getpid()}{PULSE_SUFFIX}")
        self.messages = self._read()
        """This iterator ends when the engine has exited or frozen."""

    def wait_until_loaded(self) -> None:
        self._socket.settimeout(seconds := self._host["load_seconds"])
        kind, _, reason = next(self.messages, (Kind.NOT_LOADED, 0, b""))
        if kind != Kind.LOADED:
            self.stop()
            if self._has_timed_out:
                raise EngineNotLoaded(f"its load took longer than --load-timeout, {seconds:g} s")
            died = f"the engine exited with status {self._process.returncode} while loading"
            raise EngineNotLoaded(reason.decode("utf-8") or died)
        self._socket.settimeout(min(_FROZEN_SECONDS, self._host["stall_seconds"]))

    def write(self, kind: Kind, handle: int, payload: bytes = b"") -> None:
        try:
            self._socket.sendall(wire.pack(kind, handle, payload))
        except OSError:
            self.disconnect()  # That ends `messages`, and so fails the engine's requests.

    def disconnect(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def stop(self) -> None:
        self._socket.close()
        end_group(self._process)

    def _read(self) -> Iterator[wire.Message]:
        unpacker = wire.Unpacker()
        try:
            while data := self._socket.recv(1 << 18):
                yield from unpacker.feed(data)
        except TimeoutError:
            self._has_timed_out = True
            self._process.kill()
        except ConnectionResetError:
            pass

    def _start(self, args: dict[str, str], connection: socket.socket) -> "subprocess.Popen[bytes]":
        host = self._host
        config = json.loads(args["model_config"])
        instance = Instance.from_triton(args, config)
        declared = config.get("parameters", {})
        configured = {key: value["string_value"] for key, value in declared.items()}
        parameters = host["default_parameters"] | configured
        launch = wire.Launch(
            socket=connection.fileno(),
            model=args["model_name"],
            version=args["model_version"],
            instance=args["model_instance_name"],
            position=instance.position,
            gpu=instance.gpu,
            is_only_instance=instance_count(config) == 1,
            repository=args["model_repository"],
            parameters=parameters,
            sockets_dir=host["sockets_dir"],
            log_level=host["log_level"],
            stall_seconds=host["stall_seconds"],
            whole_repository=host["repository"],
        )
        # Undo what was changed for the stub's sake. The engine's Python need not have llmserve.
        restored = {**os.environ, **host["environment"]}
        environment = {key: value for key, value in restored.items() if value is not None}
        search_path = [str(_BACKEND_DIR), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
        python = parameters.get("engine_python") or host["python"]
        try:
            return subprocess.Popen(
                [_as_bytes(python), "-P", "-m", "llmserve.worker", json.dumps(launch._asdict())],
                env={key: _as_bytes(value) for key, value in environment.items()},
                cwd=_as_bytes(host["working_dir"]),
                pass_fds=[connection.fileno()],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.STDOUT,  # Triton's stderr is its log, not the operator's.
                start_new_session=True,
            )
        except OSError as error:
            message = f"cannot run the engine's Python {python}: {error.strerror}"
            raise EngineNotLoaded(message) from None


def end_group(process: "subprocess.Popen[bytes]") -> None:
    """Gives an engine's process time to exit, and then ends whatever is left of its group."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_SECONDS)
    # An engine that crashed leaves its workers behind, so the whole group is signalled.
    with contextlib.suppress(ProcessLookupError):
        for _ in range(20):
            os.killpg(process.pid, signal.SIGTERM)
            time.sleep(0.1)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _as_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")

"""Describes how a local Triton is to run, and builds its command line."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from llmserve.triton.reaper import LEADER_PID_FILE
from llmserve.triton.security import Security

# Triton appends the port to a Unix socket's name.
_SOCKET_PORT = 8001
_STUB_BACKENDS = ("python", "llmserve", "vllm", "onnxruntime", "fil")

LOAD_SECONDS = 6 * 3600
"""This is the default deadline of a load. It is enough to download a terabyte at 50 MB/s."""
LOAD_THREADS = 64
"""Each load holds a thread until it ends. llmserve decides which of them may overlap."""


@dataclass(frozen=True)
class Ports:
    """Lists Triton's own KServe ports, which know nothing of the frontend's API keys."""

    host: str
    grpc: int
    http: int | None = None
    grpc_security: Security = field(default_factory=Security)


@dataclass(frozen=True)
class Launch:
    repository: Path
    backends_dir: Path
    scratch: Path
    explicit_control: bool = True
    """If true, models load on request. If not, all load at the start and cannot be changed."""
    ports: Ports | None = None
    engine_ranks: Mapping[str, int] = field(default_factory=dict)
    """This maps each TensorRT-LLM engine that may be loaded to its world size."""
    engines_reload: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)
    show_log: bool = False
    verbosity: int = 0
    drain_seconds: float = 0
    load_seconds: float = LOAD_SECONDS
    stall_seconds: float = 300

    @property
    def load_threads(self) -> int:
        # Left to itself, Triton must load one at a time: engines size their caches by the free
        # GPU memory.
        return LOAD_THREADS if self.explicit_control else 1

    @property
    def shm_prefix(self) -> str:
        return f"{self.scratch.name}_"

    @property
    def metrics_socket(self) -> Path:
        return self.scratch / "metrics"

    @property
    def engines_dir(self) -> Path:
        return self.scratch / "engines"

    @property
    def multiprocess_dir(self) -> Path:
        """This folder exists if Triton has the stock vLLM backend."""
        return self.scratch / "multiprocess"

    @property
    def unrecoverable_marker(self) -> Path:
        """This file, which every worker can see, exists while Triton's restarts keep failing."""
        return self.scratch / "unrecoverable"

    @property
    def grpc_target(self) -> str:
        if not self.ports:
            return f"unix:{self.scratch}/grpc0:{_SOCKET_PORT}"
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.ports.host, self.ports.host)
        return f"{_bracketed(host)}:{self.ports.grpc}"

    @property
    def needs_mpi(self) -> bool:
        return any(ranks > 1 for ranks in self.engine_ranks.values())

    def backend_settings(self, rank: int = 0) -> dict[str, dict[str, str]]:
        prefix = {"shm-region-prefix-name": f"{self.shm_prefix}{rank}_"}
        return dict.fromkeys(_STUB_BACKENDS, prefix)

    def command(self, executable: Path) -> list[str]:
        leader = [*self._triton(executable, 0), f"--metrics-address=unix:{self.metrics_socket}"]
        if not self.needs_mpi:
            return leader
        # Left to itself, Open MPI 4 confines each of one or two ranks to a single core.
        mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        pid_file = str(self.scratch / LEADER_PID_FILE)
        leader = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', pid_file, *leader]
        if len(self.engine_ranks) > 1 or self.engines_reload:
            # One MPI world holds one engine, once. The orchestrator spawns a world for each.
            return [*mpirun, "-x", "TRTLLM_ORCHESTRATOR=1", "-n", "1", *leader]
        ((engine, ranks),) = self.engine_ranks.items()
        command = [*mpirun, "-n", "1", *leader]
        for rank in range(1, ranks):
            follower = [f"--load-model={engine}", "--allow-metrics=false"]
            command += [":", "-n", "1", *self._triton(executable, rank), *follower]
        return command

    def _triton(self, executable: Path, rank: int) -> list[str]:
        explicit = self.explicit_control or rank > 0
        return [
            str(executable),
            f"--model-repository={self.repository}",
            f"--model-control-mode={'explicit' if explicit else 'none'}",
            f"--exit-on-error={'true' if explicit else 'false'}",
            f"--model-load-thread-count={self.load_threads}",
            f"--backend-directory={self.backends_dir}",
            *(
                f"--backend-config={backend},{key}={value}"
                for backend, settings in self.backend_settings(rank).items()
                for key, value in settings.items()
            ),
            *self._listeners(rank),
            f"--log-verbose={self.verbosity}",
            f"--exit-timeout-secs={round(self.drain_seconds) + 2}",
        ]

    def _listeners(self, rank: int) -> list[str]:
        if rank or not self.ports:
            socket = f"--grpc-address=unix:{self.scratch}/grpc{rank}"
            return [socket, f"--grpc-port={_SOCKET_PORT}", "--allow-http=false"]
        host, grpc, http = self.ports.host, self.ports.grpc, self.ports.http
        listeners = [f"--grpc-address={_bracketed(host)}", f"--grpc-port={grpc}"]
        listeners += self.ports.grpc_security.flags
        if http is None:
            return [*listeners, "--allow-http=false"]
        address = f"ipv6:{host}" if ":" in host else host
        return [*listeners, f"--http-address={address}", f"--http-port={http}"]


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host

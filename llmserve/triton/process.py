"""Runs a local Triton as a child process, under `reaper.py`."""

import asyncio
import contextlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from llmserve.triton import reaper
from llmserve.triton.client import Tls, TritonClient
from llmserve.triton.errors import TritonError
from llmserve.triton.installation import Installation
from llmserve.triton.launch import Launch
from llmserve.triton.security import Security, key_header

_START_SECONDS = 120
# A Unix socket's path may be 107 bytes long, and ours add up to 45 to the temporary folder's.
_MAX_TEMP_DIR_LENGTH = 60


def is_shell_safe(path: str) -> bool:
    """Says whether a path needs no quoting. Triton passes its stub's path to a shell unquoted."""
    return re.fullmatch(r"[A-Za-z0-9_./+@=,-]+", path) is not None


@contextlib.contextmanager
def scratch_dir() -> Iterator[Path]:
    """Yields a folder that only this user can enter, for one run's sockets and generated files."""
    parent = tempfile.gettempdir()
    fits = len(parent) <= _MAX_TEMP_DIR_LENGTH and is_shell_safe(parent)
    parent = parent if fits else "/tmp"
    with tempfile.TemporaryDirectory("", "llmserve-", parent, ignore_cleanup_errors=True) as path:
        yield Path(path)


def client_for(launch: Launch) -> TritonClient:
    """Returns a client for a local Triton, which has its key and trusts its certificate."""
    security = launch.ports.grpc_security if launch.ports else Security()
    tls = None
    if own := security.tls:
        certificate = own.certificate.read_bytes()
        tls = Tls(certificate, own.key.read_bytes(), certificate, own.name)
    return TritonClient(launch.grpc_target, tls, key_header(security.key))


class TritonProcess:
    def __init__(self, installation: Installation, launch: Launch) -> None:
        self._installation = installation
        self._launch = launch
        self._log = launch.scratch / "triton.log"

    @contextlib.asynccontextmanager
    async def run(self) -> AsyncIterator[TritonClient]:
        """Starts Triton and yields a client. On exit, it waits for all of Triton's processes."""
        if self._launch.needs_mpi and not shutil.which("mpirun"):
            raise TritonError("an engine spans several GPUs, and that needs mpirun on PATH")
        await self._start()
        try:
            async with contextlib.aclosing(client_for(self._launch)) as self._client:
                await self._wait_until_live()
                yield self._client
        finally:
            assert self._reaper.stdin
            self._reaper.stdin.close()
            await self._reaper.wait()

    async def restart(self) -> None:
        """Replaces Triton. The client that `run` yielded reconnects by itself."""
        self._send(reaper.STOP)
        await self._reaper.wait()
        for stale in (self._launch.metrics_socket, *self._launch.engines_dir.glob("*")):
            stale.unlink(missing_ok=True)
        await self._start()
        await self._wait_until_live()

    def drain(self) -> None:
        self._send(reaper.DRAIN)

    @property
    def exit_error(self) -> TritonError | None:
        """Returns an error that says why Triton has exited, or None while it runs."""
        if (status := self._reaper.returncode) is None:
            return None
        if status > 128:
            return TritonError(f"Triton was ended by signal {status - 128}")
        log = self._log.read_text(errors="replace")
        last_line = log.strip().rpartition("\n")[2] or "see --log-level debug"
        return TritonError(f"Triton exited with status {status}: {last_line}")

    async def _start(self) -> None:
        launch = self._launch
        with self._log.open("w") as log:
            self._reaper = await asyncio.create_subprocess_exec(
                *(sys.executable, "-I", "-S", reaper.__file__, launch.scratch, launch.shm_prefix),
                *launch.command(self._installation.executable),
                cwd=launch.scratch,  # The stub imports from its working directory first.
                env={**os.environ, **self._installation.environment, **launch.environment},
                stdin=asyncio.subprocess.PIPE,
                # Engines write their progress to Triton's stdout. Its own log, which on a CPU is
                # mostly alarms about CUDA, goes to its stderr.
                stdout=sys.stderr.fileno(),
                stderr=sys.stderr.fileno() if launch.show_log else log.fileno(),
                start_new_session=True,  # Ctrl-C is for the frontend, which drains first.
            )

    def _send(self, request: bytes) -> None:
        if self._reaper.stdin and not self._reaper.stdin.is_closing() and not self.exit_error:
            self._reaper.stdin.write(request)

    async def _wait_until_live(self) -> None:
        # A Triton that loads its own models listens only afterwards.
        launch = self._launch
        loads = 0 if launch.explicit_control else len(list(launch.repository.iterdir()))
        try:
            async with asyncio.timeout(_START_SECONDS + loads * launch.load_seconds):
                while not await self._client.is_live():
                    if exit_error := self.exit_error:
                        raise exit_error
                    await asyncio.sleep(0.05)
        except TimeoutError as error:
            failure = "load its models within --load-timeout" if loads else "start"
            raise TritonError(f"Triton did not {failure}: see --log-level debug") from error

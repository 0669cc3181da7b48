"""A Triton of our own: a child process that listens only on private Unix sockets."""

import asyncio
import contextlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from llmserve.triton.client import TritonClient
from llmserve.triton.errors import TritonError
from llmserve.triton.installation import Installation

_KEEPER = Path(__file__).with_name("keeper.py")
_GRPC_PORT = 8001
_START_SECONDS = 120
# A Unix socket's path may be 107 bytes long, and ours add up to 45 to the temporary folder's.
_LONGEST_TEMP_DIR = 60


def is_plain(path: str) -> bool:
    """Triton starts its stub through a shell, and quotes nothing. A space makes a load hang."""
    return re.fullmatch(r"[A-Za-z0-9_./+@=,-]+", path) is not None


@contextlib.contextmanager
def scratch_dir() -> Iterator[Path]:
    """A folder that only this user can enter, for one run's sockets and generated files."""
    parent = tempfile.gettempdir()
    fits = len(parent) <= _LONGEST_TEMP_DIR and is_plain(parent)
    path = Path(tempfile.mkdtemp(prefix="llmserve-", dir=parent if fits else "/tmp"))
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


class TritonProcess:
    def __init__(self, installation: Installation, scratch: Path) -> None:
        self.backends_dir = scratch / "backends"
        self.metrics_socket = scratch / "metrics"
        self._installation = installation
        self._scratch = scratch
        self.backends_dir.mkdir()
        for backend in installation.backends_dir.iterdir():
            (self.backends_dir / backend.name).symlink_to(backend)

    @contextlib.asynccontextmanager
    async def run(self, repository: Path, *, verbose: bool) -> AsyncIterator[TritonClient]:
        """Start with no model loaded. On leaving, wait until every descendant has gone."""
        shm_prefix = f"{self._scratch.name}_"
        plainly_named = self._scratch / "repository"
        plainly_named.symlink_to(repository)
        with (self._scratch / "triton.log").open("w+", errors="replace") as self._log:
            self._keeper = await asyncio.create_subprocess_exec(
                *(sys.executable, "-I", "-S", _KEEPER, self._scratch, shm_prefix),
                *self._command(plainly_named, shm_prefix),
                cwd=self._scratch,  # The stub imports from its working directory first.
                env=os.environ | self._installation.environment,
                stdin=asyncio.subprocess.PIPE,
                # Engines write their progress to Triton's stdout. Its own log, which on a CPU is
                # mostly alarms about CUDA, goes to its stderr.
                stdout=sys.stderr.fileno(),
                stderr=sys.stderr.fileno() if verbose else self._log.fileno(),
                start_new_session=True,  # Ctrl-C is for the frontend, which drains first.
            )
            try:
                client = TritonClient(f"unix:{self._scratch}/grpc:{_GRPC_PORT}")
                async with contextlib.aclosing(client):
                    await self._wait_until_live(client)
                    yield client
            finally:
                assert self._keeper.stdin
                self._keeper.stdin.close()
                await self._keeper.wait()

    async def death(self) -> TritonError:
        """Waits for Triton to exit, and says why it did."""
        status = await self._keeper.wait()
        if status > 128:
            return TritonError(f"Triton was ended by signal {status - 128}")
        self._log.seek(0)
        last_line = self._log.read().strip().rpartition("\n")[2] or "see --log-level debug"
        return TritonError(f"Triton exited with status {status}: {last_line}")

    async def _wait_until_live(self, client: TritonClient) -> None:
        deadline = asyncio.get_running_loop().time() + _START_SECONDS
        while not await client.is_live():
            if self._keeper.returncode is not None:
                raise await self.death()
            if asyncio.get_running_loop().time() > deadline:
                raise TritonError("Triton did not start: see --log-level debug")
            await asyncio.sleep(0.05)

    def _command(self, repository: Path, shm_prefix: str) -> list[str]:
        return [
            str(self._installation.executable),
            f"--model-repository={repository}",
            "--model-control-mode=explicit",
            f"--backend-directory={self.backends_dir}",
            f"--backend-config=python,shm-region-prefix-name={shm_prefix}",
            f"--backend-config=llmserve,shm-region-prefix-name={shm_prefix}",
            "--allow-http=false",
            f"--grpc-address=unix:{self._scratch}/grpc",
            f"--grpc-port={_GRPC_PORT}",  # Triton appends it to the socket's name.
            f"--metrics-address=unix:{self.metrics_socket}",
            "--exit-timeout-secs=2",
        ]

"""A Triton of our own, as a child process."""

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
from llmserve.triton.launch import Launch

_KEEPER = Path(__file__).with_name("keeper.py")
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
    def __init__(self, installation: Installation, launch: Launch) -> None:
        self._installation = installation
        self._launch = launch

    @contextlib.asynccontextmanager
    async def run(self) -> AsyncIterator[TritonClient]:
        """On leaving, waits until every descendant has gone."""
        launch = self._launch
        if launch.needs_mpi and not shutil.which("mpirun"):
            raise TritonError("an engine spans several GPUs, and that needs mpirun on PATH")
        with (launch.scratch / "triton.log").open("w+", errors="replace") as self._log:
            self._keeper = await asyncio.create_subprocess_exec(
                *(sys.executable, "-I", "-S", _KEEPER, launch.scratch, launch.shm_prefix),
                *launch.command(self._installation.executable),
                cwd=launch.scratch,  # The stub imports from its working directory first.
                env={**os.environ, **self._installation.environment, **launch.environment},
                stdin=asyncio.subprocess.PIPE,
                # Engines write their progress to Triton's stdout. Its own log, which on a CPU is
                # mostly alarms about CUDA, goes to its stderr.
                stdout=sys.stderr.fileno(),
                stderr=sys.stderr.fileno() if launch.show_log else self._log.fileno(),
                start_new_session=True,  # Ctrl-C is for the frontend, which drains first.
            )
            try:
                async with contextlib.aclosing(TritonClient(launch.grpc_target)) as client:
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
        # A Triton that loads its own models listens only afterwards, however long they take.
        seconds = _START_SECONDS if self._launch.controlled else None
        try:
            async with asyncio.timeout(seconds):
                while not await client.is_live():
                    if self._keeper.returncode is not None:
                        raise await self.death()
                    await asyncio.sleep(0.05)
        except TimeoutError as error:
            raise TritonError("Triton did not start: see --log-level debug") from error

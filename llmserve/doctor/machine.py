"""Finds the GPUs, backends and engines on this machine, without importing any of them."""

import contextlib
import os
import re
import shutil
import subprocess
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

from llmserve.repository.releases import RELEASES, Release, base_version, checked_release
from llmserve.triton.installation import Installation
from llmserve.worker.placement import visible_gpus
from llmserve.worker.staging import RUNNERS

_LOCATE = "import importlib.util as u, sys; print(u.find_spec(sys.argv[1]).origin)"
_VERSION = re.compile(r"""^__version__ = (?:version = )?["'](.+)["']""", re.MULTILINE)


class Package(NamedTuple):
    version: str
    root: Path | None = None
    """This folder holds the package's source, if it is installed here."""


class Overrides(NamedTuple):
    release: str | None = None
    vllm: str | None = None
    tensorrt_llm: str | None = None
    gpus: int | None = None


@dataclass(frozen=True)
class Machine:
    """Describes where a repository is to run: on this machine, with the user's overrides."""

    gpus: int
    triton_release: str | None = None
    vllm: Package | None = None
    """This is the vLLM that the stock backend imports."""
    tensorrt_llm: Package | None = None
    stock_backend: Path | None = None
    has_stock_backend: bool = False
    """Without the stock vLLM backend, llmserve's own serves the models that name it."""
    backends: frozenset[str] | None = None
    """This is None if Triton's backends are not known."""

    @property
    def shipped(self) -> Release | None:
        """Returns the versions in NVIDIA's image of this Triton release, if they are known."""
        return RELEASES.get(self.triton_release or "")

    @classmethod
    def detect(cls, triton: Installation | None) -> Self:
        if triton is None or triton.is_bundled:
            return cls(len(visible_gpus()), backends=frozenset({"python", *RUNNERS}))
        stock = triton.backends_dir / "vllm"
        python = shutil.which("python3")  # The Python backend's stub uses this one.
        return cls(
            len(visible_gpus()),
            os.environ.get("NVIDIA_TRITON_SERVER_VERSION"),
            locate(python, "vllm") if python and stock.is_dir() else None,
            locate(python, "tensorrt_llm") if python else None,
            stock if stock.is_dir() else None,
            stock.is_dir(),
            frozenset(path.name for path in triton.backends_dir.glob("*")),
        )

    def with_overrides(self, overrides: Overrides) -> Self:
        """Returns a copy with overrides. For another Triton release, only the GPUs are kept."""
        release, vllm, tensorrt_llm, gpus = overrides
        is_other = release and checked_release(release) != self.triton_release
        here = type(self)(self.gpus, release, has_stock_backend=True) if is_other else self
        for version in filter(None, (vllm, tensorrt_llm)):
            base_version(version)  # This raises an error if the version is malformed.
        return replace(
            here,
            gpus=self.gpus if gpus is None else gpus,
            vllm=Package(vllm) if vllm else here.vllm,
            tensorrt_llm=Package(tensorrt_llm) if tensorrt_llm else here.tensorrt_llm,
            has_stock_backend=here.has_stock_backend or bool(vllm),
        )


@cache
def locate(python: str, name: str) -> Package | None:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = [python, "-c", _LOCATE, name]
        found = subprocess.run(command, capture_output=True, check=True, timeout=30, cwd="/")
        folder = Path(os.fsdecode(found.stdout.strip())).parent
        for path in sorted(folder.glob("*version.py")):
            if version := _VERSION.search(path.read_text("utf-8")):
                return Package(version[1], folder.parent)
    return None

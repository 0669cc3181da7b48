"""Laying out the llmserve backend where Triton will look for it."""

import json
import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def stage_backend(
    backends_dir: Path, sockets_dir: Path, stub_only: Iterable[str], log_level: str
) -> None:
    """Write the backend into `backends_dir`.

    It is a copy, so that the stub and the engine can import llmserve without seeing the rest of
    this environment. `stub_only` names the variables that are changed for Triton's sake, and which
    engines get back as they are now.
    """
    backend = backends_dir / "llmserve"
    for package in ("generation", "worker"):
        shutil.copytree(_PACKAGE / package, backend / "llmserve" / package)
    shutil.copy(_PACKAGE / "__init__.py", backend / "llmserve")
    (backend / "model.py").write_text("from llmserve.worker.relay import TritonPythonModel\n")
    host = {
        "python": sys.executable,
        "working_dir": str(Path.cwd()),
        "sockets_dir": str(sockets_dir),
        "log_level": log_level,
        "environment": {name: os.environ.get(name) for name in stub_only},
    }
    (backend / "host.json").write_text(json.dumps(host))

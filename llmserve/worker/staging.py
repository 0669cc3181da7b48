"""Lays out llmserve's backends where Triton will look for them."""

import json
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).parents[1]
# This copy goes first on the path, or the stub could import another installed llmserve.
_ENTRY = """import os, sys
sys.path.insert(0, os.path.dirname(__file__))
from llmserve.worker.{} import TritonPythonModel
"""


class Runner(NamedTuple):
    module: str
    requirements: str


RUNNERS = {
    "onnxruntime": Runner("runners.onnx_runner", "onnxruntime>=1.20,<2\n"),
    "fil": Runner("runners.fil_runner", "xgboost-cpu>=3,<4\n"),
}


def stage_backends(
    backends_dir: Path,
    installed: Path,
    sockets_dir: Path,
    *,
    stub_only: Iterable[str],
    repository: Path | None = None,
    log_level: str = "info",
    stall_seconds: float = 300,
    load_seconds: float | None = None,
    default_parameters: Mapping[str, str] = {},
) -> None:
    """Fills `backends_dir` with Triton's `installed` backends and llmserve's own.

    `stub_only` names the variables that are changed for Triton's sake. Engines get them back with
    their present values.
    """
    host = {
        "python": sys.executable,
        "working_dir": str(Path.cwd()),
        "sockets_dir": str(sockets_dir),
        "repository": repository and str(repository),
        "log_level": log_level,
        "stall_seconds": stall_seconds,
        "load_seconds": load_seconds,
        "default_parameters": default_parameters,
        "environment": {name: os.environ.get(name) for name in stub_only},
    }
    backends_dir.mkdir()
    for backend in installed.iterdir():
        if backend.name != "llmserve":
            (backends_dir / backend.name).symlink_to(backend)
    # Where Triton has no stock vLLM backend, llmserve's serves the models that name it.
    for backend in (backends_dir / "llmserve", backends_dir / "vllm"):
        if not backend.exists():
            _write(backend, "relay")
            (backend / "host.json").write_text(json.dumps(host))
    for name, runner in RUNNERS.items():
        if not (backend := backends_dir / name).exists():
            _write(backend, runner.module)
            (backend / "requirements.txt").write_text(runner.requirements)


def _write(backend: Path, module: str) -> None:
    # The link lets stubs and engines import llmserve, with its cached bytecode, without seeing the
    # rest of this environment.
    backend.mkdir()
    (backend / "llmserve").symlink_to(_PACKAGE)
    (backend / "model.py").write_text(_ENTRY.format(module))

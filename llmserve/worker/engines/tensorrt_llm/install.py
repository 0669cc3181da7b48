"""Makes the engine's own environment, for the command `llmserve-install-tensorrt-llm`.

TensorRT-LLM pins releases of transformers and FastAPI that llmserve's frontend cannot use. It also
pins an llguidance that misreads llmserve's grammars, and uv can override that pin.
"""

import argparse
import importlib.util
import os
import shlex
import subprocess
import sys
from pathlib import Path

REQUIREMENTS = ("tensorrt-llm>=1.2.1,<1.3", "msgspec>=0.19", "prometheus-client>=0.20")
OVERRIDE = "llguidance>=1.7.6,<1.8"


def main() -> None:
    parser = argparse.ArgumentParser(description="Install TensorRT-LLM in a new environment.")
    parser.add_argument("folder", metavar="DIR", type=Path, help="Make the environment here.")
    folder = parser.parse_args().folder.absolute()
    if not importlib.util.find_spec("uv"):
        sys.exit(
            "error: this needs llmserve's 'tensorrt-llm' extra: pip install \".[tensorrt-llm]\""
        )
    python, overrides = folder / "bin/python", folder / "overrides.txt"
    if not python.exists():
        # Of the releases of Python that llmserve runs on, TensorRT-LLM has wheels for one.
        _uv("venv", "--python", os.environ.get("UV_PYTHON", "3.12"), folder)
    overrides.write_text(f"{OVERRIDE}\n")
    _uv("pip", "install", "--python", python, "--overrides", overrides, *REQUIREMENTS, OVERRIDE)
    print(f"Serve with: --engine tensorrt-llm --engine-python {shlex.quote(str(python))}")


def _uv(*arguments: str | Path) -> None:
    if status := subprocess.call([sys.executable, "-m", "uv", *arguments]):
        sys.exit(status)

"""Gives each stub of the bundled Triton the packages that its own model asks for.

Triton has one environment for all its models, so a copy of this is put there, to run at start-up.
"""

import hashlib
import os
import site
import sys
from pathlib import Path

REQUIREMENTS = "requirements.txt"


def packages_dir(environment: Path, requirements: bytes) -> Path:
    return environment / "packages" / hashlib.sha256(requirements).hexdigest()[:16]


def add_packages() -> None:
    command, *arguments = os.fsdecode(Path("/proc/self/cmdline").read_bytes()).split("\0")[:-1]
    if command.endswith("triton_python_backend_stub"):
        # The version's folder, and the backend's if that is written in Python.
        for file in (Path(arguments[0]).parent / REQUIREMENTS, Path(arguments[-1], REQUIREMENTS)):
            if file.is_file():
                site.addsitedir(str(packages_dir(Path(sys.prefix), file.read_bytes())))

"""Defines the slow steps of packaging, which run in the new version's folder or are printed."""

import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from llmserve.errors import RepositoryError
from llmserve.repository.source import copy_source


@dataclass(frozen=True)
class CopyModel:
    """Copies a folder, or downloads a model from Hugging Face."""

    source: str
    target: str
    revision: str | None = None

    def run(self, folder: Path, repository: Path) -> None:
        copy_source(self.source, self.revision, folder / self.target, repository)

    def __str__(self) -> str:
        if Path(self.source).is_dir():
            return shlex.join(["cp", "-rL", self.source, self.target])
        revision = ["--revision", self.revision] if self.revision else []
        return shlex.join(["hf", "download", self.source, *revision, "--local-dir", self.target])


@dataclass(frozen=True)
class Command:
    arguments: Sequence[object]
    missing: str | None = None
    """Names the program or script that the command needs, if this machine lacks it."""

    def run(self, folder: Path, repository: Path) -> None:
        if status := subprocess.run(list(map(str, self.arguments)), cwd=folder).returncode:
            raise RepositoryError(f"this command failed with status {status}: {self}")

    def __str__(self) -> str:
        return shlex.join(map(str, self.arguments))


@dataclass(frozen=True)
class Remove:
    target: str

    def run(self, folder: Path, repository: Path) -> None:
        shutil.rmtree(folder / self.target)

    def __str__(self) -> str:
        return shlex.join(["rm", "-r", self.target])


@dataclass(frozen=True)
class CopyFile:
    source: Path
    target: str

    def run(self, folder: Path, repository: Path) -> None:
        (folder / self.target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self.source, folder / self.target)

    def __str__(self) -> str:
        return shlex.join(["cp", str(self.source), self.target])


Step = CopyModel | CopyFile | Command | Remove

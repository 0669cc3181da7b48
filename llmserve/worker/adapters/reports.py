"""Shares adapter reports among a version's instances, since Triton asks only one of them."""

import contextlib
import os
from pathlib import Path

import msgspec

from llmserve.protocol.adapters import AdapterReport


class _Entry(msgspec.Struct):
    version_folder: str
    pid: int
    report: AdapterReport


class SharedReports:
    def __init__(self, file: Path, version_folder: Path) -> None:
        """Each engine under one Triton has a `file` in the same folder, with the same suffix."""
        self._file = file
        self._version_folder = str(version_folder)
        self._written: AdapterReport | None = None

    def write(self, report: AdapterReport) -> None:
        if report != self._written:
            draft = self._file.with_suffix(".draft")
            draft.write_bytes(
                msgspec.json.encode(_Entry(self._version_folder, os.getpid(), report))
            )
            draft.replace(self._file)
            self._written = report

    def of_others(self) -> list[AdapterReport]:
        reports = []
        for file in set(self._file.parent.glob(f"*{self._file.suffix}")) - {self._file}:
            with contextlib.suppress(OSError, msgspec.DecodeError):
                entry = msgspec.json.decode(file.read_bytes(), type=_Entry)
                if entry.version_folder == self._version_folder:
                    os.kill(entry.pid, 0)  # This raises if the engine has died.
                    reports.append(entry.report)
        return reports

    def close(self) -> None:
        self._file.unlink(missing_ok=True)

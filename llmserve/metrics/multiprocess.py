"""Reads the files in which vLLM keeps its metrics under the stock backend, a set per process.

prometheus-client would add the processes up, and so merge two models of one name. Here each keeps
its own series, so they can go when it does without any counter seeming to fall.
"""

import contextlib
import errno
import fcntl
import re
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from prometheus_client import Metric, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from llmserve.logs import log

_FILE = re.compile(r"(counter|histogram|summary|gauge_[a-z]+)_(?P<process>[\w-]+)\.db")
# A dead process's files stay this long, so that Prometheus sees its last counts.
_LINGER_SECONDS = 120

Owners = Callable[[], Mapping[str, Mapping[str, str]]]
"""Returns extra labels for each process that it can identify."""


class MultiprocessFolder(Collector):
    def __init__(self, folder: Path, owners: Owners = dict) -> None:
        self._folder = folder
        self._find_owners = owners
        self._owners: dict[str, Mapping[str, str]] = {}
        self._dead_since: dict[str, float] = {}
        self._has_warned = False
        self._lock = threading.Lock()

    def read(self) -> str:
        with self._lock:
            return generate_latest(self).decode()

    def collect(self) -> Iterator[Metric]:
        processes: dict[str, list[Path]] = defaultdict(list)
        for path in sorted(self._folder.iterdir()):
            if found := _FILE.fullmatch(path.name):
                processes[found["process"]].append(path)
        if processes.keys() - self._owners.keys():
            self._owners = {p: {} for p in processes} | self._owners | dict(self._find_owners())
        self._owners = {process: self._owners[process] for process in processes}
        self._dead_since = {p: since for p, since in self._dead_since.items() if p in processes}

        families: dict[str, Metric] = {}
        unreadable = Metric("llmserve_metrics_unreadable_files", "Unreadable vLLM files.", "gauge")
        failures = 0
        for process, paths in processes.items():
            labels = {"process": process, **self._owners[process]}
            for path in self._files_to_read(process, paths):
                try:
                    found_families = MultiProcessCollector.merge([str(path)])
                except Exception as error:  # It trusts every length and key in the file.
                    log.debug("Cannot read %s: %r", path.name, error)
                    failures += 1
                    continue
                for family in found_families:
                    samples = [s._replace(labels=labels | s.labels) for s in family.samples]
                    family.samples = []
                    families.setdefault(family.name, family).samples += samples
        unreadable.add_sample(unreadable.name, {}, failures)
        yield from (*families.values(), unreadable)

    def _files_to_read(self, process: str, paths: list[Path]) -> list[Path]:
        if any(map(self._has_writer, paths)):
            self._dead_since.pop(process, None)
            return paths
        now = time.monotonic()
        if now - self._dead_since.setdefault(process, now) < _LINGER_SECONDS:
            return [path for path in paths if not path.name.startswith("gauge")]
        for path in paths:
            with contextlib.suppress(OSError):  # The folder may be read-only.
                path.unlink()
        return []

    def _has_writer(self, path: Path) -> bool:
        """Tries to lease the file, which Linux refuses while any container is writing to it."""
        try:
            with path.open("rb") as file:
                # If a writer comes meanwhile, the usual SIGIO would kill this process.
                fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except FileNotFoundError:
            pass
        except OSError as error:
            if error.errno != errno.EAGAIN and not self._has_warned:
                self._has_warned = True
                advice = "run as the user that Triton does, with the folder on a local disk"
                log.warning("Dead processes' metrics will stay (%s): %s", error.strerror, advice)
            return True
        return False

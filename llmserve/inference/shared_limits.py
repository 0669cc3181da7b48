"""Makes keys' limits hold across the frontends that share a store.

No request waits for the store. Each frontend admits by its own counters, and in the background
reports what it has charged, and charges itself what the others report. No clocks are compared.
"""

import asyncio
import contextlib
import secrets
import time
from collections import defaultdict
from dataclasses import dataclass

import msgspec

from llmserve.inference.admission import Admission
from llmserve.inference.key_usage import KeyUsage, UsageReport
from llmserve.inference.keys import KeyLimits
from llmserve.logs import log
from llmserve.state.base import Store, StoreError

_INTERVAL_SECONDS = 0.05
# An exchange's work grows with the keys, so the interval grows by that much for this many.
_KEYS_PER_INTERVAL = 200
_HEARTBEAT_SECONDS = 0.5
# A frontend whose report has not changed for this long is taken to be gone.
_SILENCE_SECONDS = 5
_NO_LIMITS = KeyLimits()


class _Report(msgspec.Struct):
    sent: float
    """This makes each report differ from the one before."""
    keys: dict[str, UsageReport]


@dataclass
class _Peer:
    report: _Report
    heard: float
    is_alive: bool = False
    """It is false until its report has changed, because a dead frontend leaves its last one."""


class SharedLimits:
    """Only one of a frontend's workers runs this, because they share their counters."""

    def __init__(self, admission: Admission, store: Store) -> None:
        self.is_working = True
        self._admission, self._store = admission, store
        self._name = secrets.token_hex(8)
        self._peers: dict[str, _Peer] = {}
        self._sent = _Report(0, {})

    async def run(self) -> None:
        while True:
            keys = await self.exchange()
            await asyncio.sleep(min(1, _INTERVAL_SECONDS * (1 + keys // _KEYS_PER_INTERVAL)))

    async def exchange(self) -> int:
        """Reports, applies the others' reports, and returns the number of keys that have limits."""
        limited = (key for key in self._admission.keyring if key.limits != _NO_LIMITS)
        usage = {key.digest: self._admission.usage_of(key) for key in limited}
        if not usage:
            self._peers.clear()
            return 0
        now = time.monotonic()
        gone = [name for name, peer in self._peers.items() if now - peer.heard > _SILENCE_SECONDS]
        for name in gone:
            del self._peers[name]
        try:
            found = await self._store.exchange(self._next_report(usage), gone)
        except StoreError as error:
            if self.is_working:
                log.warning("The store failed, so this frontend counts limits alone: %s", error)
            self.is_working, found = False, {}
        else:
            if not self.is_working:
                log.info("The store answers again, so limits hold across frontends")
            self.is_working = True
        self._apply(found, usage)
        return len(usage)

    def _next_report(self, usage: dict[str, KeyUsage]) -> dict[str, bytes]:
        report = _Report(time.monotonic(), {key: each.report() for key, each in usage.items()})
        is_due = report.sent - self._sent.sent >= _HEARTBEAT_SECONDS
        if not is_due and _counts(report) == _counts(self._sent):
            return {}
        self._sent = report
        return {self._name: msgspec.json.encode(report)}

    def _apply(self, found: dict[str, bytes], usage: dict[str, KeyUsage]) -> None:
        # Peers are forgotten in an outage, or all that they charged in it would be charged at once.
        self._peers = {name: peer for name, peer in self._peers.items() if name in found}
        for name in found.keys() - {self._name}:
            with contextlib.suppress(msgspec.DecodeError):
                self._hear(name, msgspec.json.decode(found[name], type=_Report), usage)
        running: dict[str, float] = defaultdict(float)
        for peer in self._peers.values():
            for digest, report in peer.report.keys.items():
                running[digest] += report.running if peer.is_alive else 0
        for digest, each in usage.items():
            each.set_running_elsewhere(running[digest])

    def _hear(self, name: str, report: _Report, usage: dict[str, KeyUsage]) -> None:
        peer = self._peers.setdefault(name, _Peer(report, time.monotonic()))
        if report.sent == peer.report.sent:
            return
        with self._admission.counters:
            for digest in report.keys.keys() & usage.keys():
                if peer.is_alive and (before := peer.report.keys.get(digest)):
                    usage[digest].charge_from_elsewhere(before, report.keys[digest])
                else:
                    usage[digest].catch_up(report.keys[digest])
        self._peers[name] = _Peer(report, time.monotonic(), is_alive=True)


def _counts(report: _Report) -> dict[str, object]:
    return {digest: (usage.running, usage.charged) for digest, usage in report.keys.items()}

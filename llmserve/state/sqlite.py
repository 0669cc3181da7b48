"""Keeps a store in a SQLite file, which the processes of one machine can share.

One thread makes every call, and waits for the GIL again after each statement and each row. So all
the writes that arrive while it is busy go into one statement.
"""

import asyncio
import json
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from llmserve.state.base import StoreError

_VERSION = 1
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA journal_size_limit = {16 * 2**20};
PRAGMA recursive_triggers = ON;  -- Without this, a row that is replaced would stay counted.
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS entries (
    owner TEXT, key TEXT, expires REAL, bytes INTEGER, value BLOB, PRIMARY KEY (owner, key)
);
CREATE INDEX IF NOT EXISTS by_age ON entries (owner, expires);
CREATE TABLE IF NOT EXISTS owners (owner TEXT PRIMARY KEY, bytes INTEGER);
CREATE TABLE IF NOT EXISTS reports (frontend TEXT PRIMARY KEY, report BLOB);
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON entries BEGIN
    INSERT INTO owners VALUES (new.owner, new.bytes)
    ON CONFLICT (owner) DO UPDATE SET bytes = bytes + new.bytes;
END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON entries BEGIN
    UPDATE owners SET bytes = bytes - old.bytes WHERE owner = old.owner;
END;
PRAGMA user_version = {_VERSION};
COMMIT;
"""
_NAMED = "entries WHERE owner = ? AND key IN (SELECT value FROM json_each(?))"
_EXPIRE = "DELETE FROM entries WHERE owner IN (SELECT owner FROM owners) AND expires <= ?"
_HELD = "SELECT json_group_object(owner, bytes) FROM owners"
# The entries of one write expire together, so they are evicted together too.
_EVICT = """
DELETE FROM entries WHERE owner = :owner AND expires <= (
    SELECT max(expires) FROM (
        SELECT expires, sum(bytes) OVER (ORDER BY expires, id) - bytes AS freed FROM (
            SELECT rowid AS id, expires, bytes FROM entries
            WHERE owner = :owner ORDER BY expires LIMIT 1000
        )
    ) WHERE freed < :bytes
)
"""
_LOCK_SECONDS = 2
_EXPIRY_INTERVAL_SECONDS = 60
_ROWS_PER_STATEMENT = 1000
# A row takes about this much beside its value, for its key and its place in the indexes.
_ROW_BYTES = 300

_Result = TypeVar("_Result")


class _Row(NamedTuple):
    owner: str
    key: str
    expires: float
    size: int
    value: bytes


@dataclass(eq=False)
class _Write:
    owner: str
    rows: list[_Row]
    size: int


class SqliteStore:
    """When it is full, the owner that would hold the most loses its oldest entries or its write."""

    def __init__(self, path: Path, seconds: float, max_bytes: int, *, is_durable: bool) -> None:
        """Opens or creates the file, or raises `StoreError`."""
        self._seconds, self._max_bytes = seconds, max_bytes
        self._thread = ThreadPoolExecutor(1, "sqlite")
        self._waiting: dict[asyncio.Future[None], _Write] = {}
        self._writer: asyncio.Task[None] | None = None
        try:
            if not path.exists():
                path.touch(0o600)
            self._db = sqlite3.connect(
                path, _LOCK_SECONDS, isolation_level=None, check_same_thread=False
            )
            self._db.execute(f"PRAGMA synchronous = {'FULL' if is_durable else 'OFF'}")
            if self._db.execute("PRAGMA user_version").fetchone()[0] > _VERSION:
                raise StoreError("it was written by a newer release of llmserve")
            self._db.executescript(_SCHEMA)
            self._expire()
        except (OSError, sqlite3.Error) as error:
            raise StoreError(str(error)) from error

    async def put(self, owner: str, entries: Mapping[str, bytes]) -> None:
        expires = time.time() + self._seconds
        rows = [_Row(owner, k, expires, len(v) + _ROW_BYTES, v) for k, v in entries.items()]
        written = asyncio.get_running_loop().create_future()
        self._waiting[written] = _Write(owner, rows, sum(row.size for row in rows))
        if not self._writer or self._writer.done():
            self._writer = asyncio.create_task(self._write_waiting())
        try:
            await written
        finally:
            self._waiting.pop(written, None)

    async def size(self, owner: str, keys: Sequence[str]) -> int:
        query = f"SELECT total(length(value)) FROM {_NAMED} AND +expires > ?"
        [(size,)] = await self._query(query, owner, json.dumps(keys), time.time())
        return int(size)

    async def get(self, owner: str, keys: Sequence[str]) -> list[bytes | None]:
        # The plus sign keeps SQLite from searching all of the owner's rows by age.
        query = f"SELECT key, value FROM {_NAMED} AND +expires > ?"
        found = dict(await self._query(query, owner, json.dumps(keys), time.time()))
        return [found.get(key) for key in keys]

    async def delete(self, owner: str, keys: Sequence[str]) -> None:
        await self._query(f"DELETE FROM {_NAMED}", owner, json.dumps(keys))

    async def exchange(self, reports: Mapping[str, bytes], gone: Sequence[str]) -> dict[str, bytes]:
        def work() -> dict[str, bytes]:
            self._db.executemany("DELETE FROM reports WHERE frontend = ?", zip(gone))
            self._db.executemany("INSERT OR REPLACE INTO reports VALUES (?, ?)", reports.items())
            return dict(self._db.execute("SELECT frontend, report FROM reports"))

        return await self._in_thread(work)

    async def aclose(self) -> None:
        if self._writer:
            await self._writer
        await self._in_thread(self._db.close)
        self._thread.shutdown()

    async def _query(self, query: str, *parameters: str | float) -> list[Any]:
        return await self._in_thread(lambda: self._db.execute(query, parameters).fetchall())

    async def _in_thread(self, work: Callable[[], _Result]) -> _Result:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except sqlite3.Error as error:
            raise StoreError(str(error)) from error

    async def _write_waiting(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, {}
            failure = f"a write would go above the store's limit of {self._max_bytes} bytes"
            try:
                stored = await self._in_thread(partial(self._write, [*batch.values()]))
            except Exception as error:  # Each caller must hear of it, whatever it is.
                stored, failure = set(), str(error)
            for written, write in batch.items():
                if written.cancelled():
                    continue
                if write in stored:
                    written.set_result(None)
                else:
                    written.set_exception(StoreError(failure))

    def _write(self, writes: list[_Write]) -> set[_Write]:
        """Returns the writes that there was room for."""
        if time.monotonic() > self._next_expiry:
            self._expire()
        writes = self._make_room(writes)
        rows = [row for write in writes for row in write.rows]
        for start in range(0, len(rows), _ROWS_PER_STATEMENT):
            some = rows[start : start + _ROWS_PER_STATEMENT]
            values = ", ".join(["(?, ?, ?, ?, ?)"] * len(some))
            self._db.execute(f"INSERT OR REPLACE INTO entries VALUES {values}", [*chain(*some)])
        return set(writes)

    def _expire(self) -> None:
        self._db.execute(_EXPIRE, [time.time()])
        self._next_expiry = time.monotonic() + _EXPIRY_INTERVAL_SECONDS

    def _make_room(self, writes: list[_Write]) -> list[_Write]:
        """Evicts before the writes, so that none of them is what goes. Returns those that fit."""
        writes, incoming = [*writes], Counter[str]()
        for write in writes:
            incoming[write.owner] += write.size
        while writes:
            held = incoming + Counter(json.loads(self._db.execute(_HELD).fetchone()[0]))
            if (excess := held.total() - self._max_bytes) <= 0:
                break
            [(writer, needed)], [(largest, _)] = incoming.most_common(1), held.most_common(1)
            # An owner that holds less than the writer needs gives up nothing for it.
            if sum(min(size, needed) for size in held.values()) > self._max_bytes:
                refused = max((w for w in writes if w.owner == writer), key=lambda w: w.size)
                writes.remove(refused)
                incoming[writer] -= refused.size
            else:
                # Freeing a little more saves the next writes from evicting too.
                wanted = {"owner": largest, "bytes": excess + self._max_bytes // 1000}
                if not self._db.execute(_EVICT, wanted).rowcount:
                    break  # Another process has just evicted them.
        return writes

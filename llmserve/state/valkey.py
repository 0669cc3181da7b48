"""Keeps a store in Valkey or Redis, which frontends on several machines can share."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from llmserve.state.base import StoreError

_MAX_CONNECTIONS = 32
_REPORTS, _REPORTS_SECONDS = "llmserve:reports", 60


class ValkeyStore:
    """The server's own `maxmemory` bounds its size."""

    def __init__(self, url: str, seconds: float) -> None:
        """Raises `StoreError` if the URL is malformed. It does not connect yet."""
        self._milliseconds = int(seconds * 1000)
        try:
            pool = BlockingConnectionPool.from_url(
                url.replace("valkey", "redis", 1) if url.startswith("valkey") else url,
                max_connections=_MAX_CONNECTIONS,
                retry=Retry(NoBackoff(), 1),  # A restart leaves dead connections in the pool.
            )
            pool.make_connection()  # type: ignore[no-untyped-call]  # This checks the options.
        except (ValueError, TypeError, RedisError):
            # The library's message may quote a part of the password.
            raise StoreError("its port or one of its options is not valid") from None
        self._client = Redis.from_pool(pool)

    async def put(self, owner: str, entries: Mapping[str, bytes]) -> None:
        transaction = self._client.pipeline()
        for name, value in zip(_names(owner, [*entries]), entries.values(), strict=True):
            transaction.set(name, value, px=self._milliseconds)
        with _as_store_error():
            await transaction.execute()

    async def size(self, owner: str, keys: Sequence[str]) -> int:
        pipeline = self._client.pipeline(transaction=False)
        for name in _names(owner, keys):
            pipeline.strlen(name)
        with _as_store_error():
            return sum(await pipeline.execute())

    async def get(self, owner: str, keys: Sequence[str]) -> list[bytes | None]:
        with _as_store_error():
            return cast(list[bytes | None], await self._client.mget(_names(owner, keys)))

    async def delete(self, owner: str, keys: Sequence[str]) -> None:
        with _as_store_error():
            await self._client.delete(*_names(owner, keys))

    async def exchange(self, reports: Mapping[str, bytes], gone: Sequence[str]) -> dict[str, bytes]:
        transaction = self._client.pipeline()
        for frontend in gone:
            transaction.hdel(_REPORTS, frontend)
        for frontend, report in reports.items():
            transaction.hset(_REPORTS, frontend, report)
            transaction.expire(_REPORTS, _REPORTS_SECONDS)
        transaction.hgetall(_REPORTS)
        with _as_store_error():
            *_, found = await transaction.execute()
        return {frontend.decode(errors="replace"): report for frontend, report in found.items()}

    async def aclose(self) -> None:
        with contextlib.suppress(RedisError, OSError):
            await self._client.aclose()


def _names(owner: str, keys: Sequence[str]) -> list[str]:
    return [f"llmserve:{owner}:{key}" for key in keys]


@contextlib.contextmanager
def _as_store_error() -> Iterator[None]:
    try:
        yield
    except (RedisError, OSError) as error:
        # A pipeline's error quotes the command that failed, which holds a user's text.
        raise StoreError(str(error).rpartition("caused error: ")[2]) from None

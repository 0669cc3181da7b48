"""Defines what a store does. It holds bytes, and knows nothing of what they mean."""

from collections.abc import Mapping, Sequence
from typing import Protocol


class StoreError(Exception):
    """The store could not do what was asked. The message is for the operator, not for clients."""


class Store(Protocol):
    """Holds values that expire. Each owner has keys of its own. Any call may raise `StoreError`."""

    async def put(self, owner: str, entries: Mapping[str, bytes]) -> None:
        """Writes the entries, and returns only when every process can read them."""

    async def size(self, owner: str, keys: Sequence[str]) -> int:
        """Returns how many bytes `get` would, so that the caller can refuse to load them."""

    async def get(self, owner: str, keys: Sequence[str]) -> list[bytes | None]:
        """Returns each key's value, or None if it was never written, or is gone."""

    async def delete(self, owner: str, keys: Sequence[str]) -> None: ...

    async def exchange(self, reports: Mapping[str, bytes], gone: Sequence[str]) -> dict[str, bytes]:
        """Writes frontends' reports, deletes those of the `gone`, and returns all that are left."""

    async def aclose(self) -> None: ...


async def probe(store: Store) -> None:
    """Raises `StoreError` unless the store can be written to."""
    await store.put("", {"probe": b""})

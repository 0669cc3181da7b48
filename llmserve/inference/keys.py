"""Describes API keys: who holds each one, and what it may use. Nothing here holds a key's text."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class KeyLimits:
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    concurrency: int | None = None


@dataclass(frozen=True)
class ApiKey:
    digest: str = field(default="", repr=False)
    """Every frontend knows the key by this. It is empty for the requests that have no key."""
    limits: KeyLimits = KeyLimits()
    is_admin: bool = False
    name: str | None = None
    models: frozenset[str] | None = None
    """If this is set, the key sees and calls no other model."""
    priority: int | None = None
    """Lower values run first. It is None only if none of the server's keys has a priority."""
    cache_salt: str | None = field(default=None, repr=False)
    """If this is set, the key shares a prefix cache only with keys that have the same salt."""
    number: int = 0
    """This is the key's position among today's keys, from 1. The log shows it."""
    index: int = 0
    """This is the key's place in the shared counters, which it keeps when the keys change."""


class Keyring:
    """Holds the keys that a server accepts now. A running request keeps the key that it found."""

    def __init__(self, keys: Iterable[ApiKey] = ()) -> None:
        self._indexes = {"": 0}
        self.replace(keys)

    def replace(self, keys: Iterable[ApiKey]) -> None:
        """Takes these keys in place of the old. One with no digest is for keyless requests."""
        indexes, given = self._indexes, {"": ApiKey()} | {key.digest: key for key in keys}
        self._keys = {
            digest: replace(key, number=number, index=indexes.setdefault(digest, len(indexes)))
            for number, (digest, key) in enumerate(given.items())
        }
        self.anonymous = self._keys[""]
        api_keys = [key for key in self if key.digest and not key.is_admin]
        self.has_api_keys = bool(api_keys)
        self.has_admin_keys = any(key.is_admin for key in self)
        self.first_priority = min((key.priority or 0 for key in api_keys), default=0)

    def follow(self, other: "Keyring") -> None:
        """Becomes a copy of another process's keyring, so that both use the same counters."""
        self._indexes = other._indexes
        self.replace(other)

    def find(self, text: bytes) -> ApiKey | None:
        """Looks up a digest, so that the time taken reveals nothing about any key's text."""
        return self._keys.get(digest_of(text)) if text else None

    def __iter__(self) -> Iterator[ApiKey]:
        return iter(self._keys.values())


def digest_of(text: bytes) -> str:
    # Stored responses name their owner by this, so it never changes.
    return hashlib.sha256(text).digest()[:16].hex()

"""The models on offer, by the names that clients use."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from llmserve.generation.errors import ModelNotFound, Unavailable
from llmserve.serving.model import ServedModel


class _Entry(NamedTuple):
    model: ServedModel
    listed: dict[str, ServedModel]
    unlisted: dict[str, ServedModel]


class _Absence(NamedTuple):
    names: Sequence[str]
    reason: str


class Catalog:
    """Each entry has a key of the caller's choosing, under which it is replaced or removed."""

    def __init__(self, lora_separator: str | None = None) -> None:
        self.loading = True
        self.outage: str | None = None
        """Why nothing is known about the models, if nothing is."""
        self.listed: dict[str, ServedModel] = {}
        self._unlisted: dict[str, ServedModel] = {}
        self._separator = lora_separator
        self._entries: dict[str, _Entry] = {}
        self._absent: dict[str, _Absence] = {}

    def add(
        self, model: ServedModel, key: str = "", also: Sequence[str] = (), *, hidden: bool = False
    ) -> None:
        """Offer a model and its adapters. Raises `ValueError` if a name is taken."""
        named = [(name, model) for name in model.card.names]
        unlisted = dict.fromkeys(also, model)
        for adapter in model.card.adapters:
            name = f"{model.name}{self._separator}{adapter}" if self._separator else adapter
            named.append((name, model.with_adapter(adapter)))
        listed = dict(named)
        if hidden:
            listed, unlisted = {}, listed | unlisted
        taken = [name for k, entry in self._entries.items() if k != key for name in entry.listed]
        taken += [name for name, _ in named]
        if clash := next((name for name in listed if taken.count(name) > 1), None):
            raise ValueError(f"another model is already served as '{clash}'")
        self._absent.pop(key, None)
        self._entries[key] = _Entry(model, listed, unlisted)
        self._index()

    def add_absent(self, key: str, names: Sequence[str], reason: str) -> None:
        """`reason` is told to clients."""
        self.remove(key)
        self._absent[key] = _Absence(names, reason)

    def remove(self, key: str) -> None:
        self._absent.pop(key, None)
        if self._entries.pop(key, None):
            self._index()

    def key_of(self, name: str) -> str | None:
        offered = (k for k, e in self._entries.items() if name in e.listed or name in e.unlisted)
        absent = (key for key, absence in self._absent.items() if name in absence.names)
        return next(offered, None) or next(absent, None)

    def require_loaded(self) -> None:
        if self.loading:
            raise Unavailable(self.outage or "The server is still loading its models.")

    def get(self, name: str) -> ServedModel:
        if model := self.listed.get(name) or self._unlisted.get(name):
            return model
        self.require_loaded()
        for absence in self._absent.values():
            if name in absence.names:
                message = f"The model {name!r} is unavailable: {absence.reason}."
                raise Unavailable(message, param="model")
        served = ", ".join(self.listed) or "none"
        raise ModelNotFound(
            f"The model {name[:200]!r} does not exist. This server has: {served}.", param="model"
        )

    async def is_ready(self) -> bool:
        """Whether any model can serve."""
        checks = (entry.model.backend.is_ready() for entry in self._entries.values())
        return any(await asyncio.gather(*checks)) and not self.loading

    def _index(self) -> None:
        entries = [self._entries[key] for key in sorted(self._entries)]
        self.listed = {name: model for entry in entries for name, model in entry.listed.items()}
        self._unlisted = {name: m for entry in entries for name, m in entry.unlisted.items()}

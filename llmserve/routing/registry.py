"""Looks models up by the names that clients use, in the current routing table."""

import asyncio
from collections.abc import Container, Iterable, Sequence
from typing import TypeVar

from llmserve.protocol.errors import InvalidRequest, ModelNotFound, ServingError, Unavailable
from llmserve.routing.route import Route
from llmserve.routing.table import RoutingTable
from llmserve.routing.tensor_model import TensorModel
from llmserve.routing.text_model import TextModel

_Value = TypeVar("_Value")


class ModelRegistry:
    def __init__(self, required: Sequence[str] = ()) -> None:
        """The server is ready when all the `required` models are, or without those when any is."""
        self.table = RoutingTable()
        self.outage: str | None = "The server is still loading its models."
        """While no replica has reported its models, requests fail with this message."""
        self._required = required
        self._views: dict[frozenset[str], ModelRegistry] = {}

    def restricted_to(self, names: frozenset[str] | None) -> "ModelRegistry":
        """Returns a registry in which only these models exist. None stands for all of them."""
        if names is None:
            return self
        if names not in self._views:
            self._views[names] = _RestrictedRegistry(self, names)
        return self._views[names]

    def require_loaded(self) -> None:
        if self.outage:
            raise Unavailable(self.outage)

    def get(self, name: str) -> TextModel:
        """Returns the text model, and the version of it, that the next request goes to."""
        if route := self.table.by_name.get(name):
            return route.pick()
        if name in self.table.tensor:
            message = f"The model {name!r} takes tensors: call it at /v2/models/{name}/infer."
            raise InvalidRequest(message, param="model")
        raise self._missing(name, self.table.listed)

    def only_model(self) -> str | None:
        """Returns the model that a request need not name, because the server has no other."""
        if len(self.table.text) != 1 or self.table.unavailable:
            return None
        listed = self.table.listed
        only_adapter = next(iter(listed)) if len(listed) == 1 else None
        return next((name for name, model in listed.items() if not model.adapter), only_adapter)

    def kserve_route(self, name: str) -> Route[TensorModel]:
        if route := self.table.kserve.get(self.family_of(name) or name):
            return route
        raise self._missing(name, self.table.tensor)

    def family_of(self, name: str) -> str | None:
        if route := self.table.by_name.get(name):
            return route.family
        if name in self.table.tensor:
            return name
        return next((f for f in self.table.unavailable if name in self._names_of(f)), None)

    def live_version(self, family: str) -> int | None:
        route = self.table.text.get(family) or self.table.tensor.get(family)
        return route.live if route else None

    def states(self) -> dict[str, bool]:
        """Returns whether each model can serve, as far as is known without asking Triton."""
        table = self.table
        return (
            {self._names_of(family)[0]: False for family in table.unavailable}
            | dict.fromkeys(table.tensor, True)
            | {name: table.by_name[name].is_available for name in table.listed}
        )

    async def check_ready(self) -> None:
        self.require_loaded()
        table = self.table

        async def is_ready(name: str) -> bool:
            route = table.by_name.get(name) or table.tensor.get(name)
            return route is not None and await route.is_ready()

        if self._required:
            if not all(await asyncio.gather(*map(is_ready, self._required))):
                raise Unavailable("A required model cannot serve.")
        elif not any(await asyncio.gather(*map(is_ready, [*table.text, *table.tensor]))):
            raise Unavailable("No model can serve.")

    def _names_of(self, family: str) -> list[str]:
        return [*self.table.public_names.get(family, ()), family]

    def _missing(self, name: str, others: Iterable[str]) -> ServingError:
        self.require_loaded()
        if reason := self.table.unavailable.get(self.family_of(name) or name):
            return Unavailable(f"The model {name!r} is unavailable: {reason}.", param="model")
        served = ", ".join(others) or "none"
        message = f"The model {name[:200]!r} does not exist. This server has: {served}."
        return ModelNotFound(message, param="model")


class _RestrictedRegistry(ModelRegistry):
    """Follows another registry. A name brings its model's aliases and versions, but no adapter."""

    def __init__(self, whole: ModelRegistry, names: frozenset[str]) -> None:
        self._whole, self._names = whole, names
        self._required, self._views = (), {}
        self._source: RoutingTable | None = None

    @property
    def outage(self) -> str | None:  # type: ignore[override]
        return self._whole.outage

    @property
    def table(self) -> RoutingTable:  # type: ignore[override]
        if self._source is not self._whole.table:
            self._source, self._table = self._whole.table, self._restrict(self._whole.table)
        return self._table

    def _restrict(self, table: RoutingTable) -> RoutingTable:
        def identity(name: str) -> tuple[str, str | None]:
            if route := table.by_name.get(name):
                return route.family, route.live_model.adapter
            return self._whole.family_of(name) or name, None

        allowed = set(map(identity, self._names))
        families = {family for family, adapter in allowed if not adapter}
        by_name = {name: r for name, r in table.by_name.items() if identity(name) in allowed}
        return RoutingTable(
            text=_only(table.text, {route.family for route in by_name.values()}),
            by_name=by_name,
            listed=_only(table.listed, by_name),
            kserve=_only(table.kserve, families),
            tensor=_only(table.tensor, families),
            unavailable=_only(table.unavailable, families),
            public_names=_only(table.public_names, families),
        )


def _only(entries: dict[str, _Value], names: Container[str]) -> dict[str, _Value]:
    return {name: value for name, value in entries.items() if name in names}

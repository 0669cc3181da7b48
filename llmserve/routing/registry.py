"""The models on offer, by the names that clients use."""

import asyncio
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from llmserve.protocol.errors import InvalidRequest, ModelNotFound, ServingError, Unavailable
from llmserve.routing.tensor_model import TensorModel
from llmserve.routing.text_model import TextModel

Variants = Sequence[TextModel]
"""One version. There are several only if its replicas describe it differently."""


class Family(NamedTuple):
    versions: Mapping[int, Variants]
    live: int
    candidate: int | None = None
    share: float = 0
    is_hidden: bool = False


class Absence(NamedTuple):
    names: Sequence[str]
    reason: str
    """Told to clients."""


class _Route(NamedTuple):
    family: str
    live: Variants
    candidate: Variants = ()
    share: float = 0


class ModelRegistry:
    def __init__(self, lora_separator: str | None = None, required: Sequence[str] = ()) -> None:
        self.unavailable: str | None = "The server is still loading its models."
        """Why nothing is known about the models, if nothing is."""
        self.families: dict[str, Family] = {}
        self.listed: dict[str, TextModel] = {}
        self.hosted: dict[str, TensorModel] = {}
        """Every family that Triton has loaded, whether or not it generates text."""
        self._separator = lora_separator
        self._required = required
        self._routes: dict[str, _Route] = {}
        self._absent: Mapping[str, Absence] = {}

    def replace(
        self, families: Mapping[str, Family], absent: Mapping[str, Absence] = {}
    ) -> dict[str, str]:
        """Returns why each family that had to be left out was."""
        kept: dict[str, Family] = {}
        listed: dict[str, _Route] = {}
        unlisted: dict[str, _Route] = {}
        faults = {}
        for key in sorted(families, key=lambda key: (key not in self.families, key)):
            family = families[key]
            routes = list(self._routes_of(key, family))
            names = [] if family.is_hidden else [name for name, _ in routes]
            if clash := next((n for n in names if n in listed or names.count(n) > 1), None):
                faults[key] = f"another model is already served as '{clash}'"
                continue
            kept[key] = family
            (unlisted if family.is_hidden else listed).update(routes)
            unlisted[key] = routes[0][1]
            unlisted.update(self._pinned(key, family))
        in_order = sorted(listed.items(), key=lambda item: item[1].family)
        self.listed = {name: route.live[0] for name, route in in_order}
        self.families, self._routes = kept, unlisted | listed
        self._absent = {**absent, **{key: Absence([key], why) for key, why in faults.items()}}
        return faults

    @property
    def tensor_models(self) -> dict[str, TensorModel]:
        return {name: hosts for name, hosts in sorted(self.hosted.items()) if hosts.is_tensor_model}

    def family_of(self, name: str) -> str | None:
        if route := self._routes.get(name):
            return route.family
        return next((key for key, absent in self._absent.items() if name in absent.names), None)

    def states(self) -> dict[str, bool]:
        """Whether each model can serve, as far as is known without asking."""
        served = {name: bool(_available(self._routes[name].live)) for name in self.listed}
        absent = (each for key, each in self._absent.items() if key not in self.families)
        return (
            {each.names[0]: False for each in absent}
            | dict.fromkeys(self.tensor_models, True)
            | served
        )

    def require_loaded(self) -> None:
        if self.unavailable:
            raise Unavailable(self.unavailable)

    def get(self, name: str) -> TextModel:
        if route := self._routes.get(name):
            is_trial = route.share and random.random() < route.share
            trial = _available(route.candidate) if is_trial else None
            return trial or _available(route.live) or route.live[0]
        if name in self.tensor_models:
            message = f"The model {name!r} takes tensors: call it at /v2/models/{name}/infer."
            raise InvalidRequest(message, param="model")
        raise self._lack_of(name, self.listed)

    def live_version(self, family: str) -> int | None:
        served = self.families.get(family) or self.tensor_models.get(family)
        return served.live if served else None

    def hosts(self, name: str) -> TensorModel:
        if hosts := self.hosted.get(self.family_of(name) or name):
            return hosts
        raise self._lack_of(name, self.tensor_models)

    def instead(self, name: str, failed: TextModel, error: ServingError) -> TextModel | None:
        """What might do better with a request that has failed. A bad replica is ejected by now."""
        if not (route := self._routes.get(name)):
            return None
        if not isinstance(error, Unavailable):
            return _available(route.live) if failed.version != route.live[0].version else None
        return _available(route.live) or _available(route.candidate)

    async def check_ready(self) -> None:
        self.require_loaded()
        tensor_models = self.tensor_models

        async def is_ready(name: str) -> bool:
            if route := self._routes.get(name):
                return await _is_ready(route)
            return name in tensor_models and await tensor_models[name].is_ready()

        if self._required:
            if not all(await asyncio.gather(*map(is_ready, self._required))):
                raise Unavailable("A required model cannot serve.")
        elif not any(await asyncio.gather(*map(is_ready, [*self.families, *tensor_models]))):
            raise Unavailable("No model can serve.")

    def _lack_of(self, name: str, others: Iterable[str]) -> ServingError:
        self.require_loaded()
        for absence in self._absent.values():
            if name in absence.names:
                message = f"The model {name!r} is unavailable: {absence.reason}."
                return Unavailable(message, param="model")
        served = ", ".join(others) or "none"
        return ModelNotFound(
            f"The model {name[:200]!r} does not exist. This server has: {served}.", param="model"
        )

    def _routes_of(self, key: str, family: Family) -> Iterator[tuple[str, _Route]]:
        is_on_trial = family.share and family.candidate is not None
        trials = family.versions.get(family.candidate or 0, ()) if is_on_trial else ()
        candidates = {key: trials, **dict(self._named(trials))}
        for name, live in self._named(family.versions[family.live]):
            yield name, _Route(key, live, candidates.get(name, ()), family.share)

    def _pinned(self, key: str, family: Family) -> Iterator[tuple[str, _Route]]:
        for version, variants in family.versions.items():
            for name, models in [(key, variants), *self._named(variants)]:
                yield f"{name}@{version}", _Route(key, models)

    def _named(self, variants: Variants) -> Iterator[tuple[str, Variants]]:
        for first in variants[:1]:
            yield from ((name, variants) for name in first.card.names)
            for adapter in first.card.adapters:
                name = f"{first.name}{self._separator}{adapter}" if self._separator else adapter
                yield (
                    name,
                    [m.with_adapter(adapter) for m in variants if adapter in m.card.adapters],
                )


def _available(variants: Variants) -> TextModel | None:
    available = [model for model in variants if model.backend.is_available]
    return random.choice(available) if available else None


async def _is_ready(route: _Route) -> bool:
    models = (*route.live, *route.candidate)
    return any(await asyncio.gather(*(model.backend.is_ready() for model in models)))

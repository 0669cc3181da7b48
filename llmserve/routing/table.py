"""Builds the routing table from what the replicas and the repository hold. It does no I/O."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from llmserve.backends.base import CannotServe
from llmserve.repository.layout import family_of
from llmserve.repository.rollout import Rollout
from llmserve.routing.route import ModelT, Route
from llmserve.routing.tensor_model import TensorModel
from llmserve.routing.text_model import TextModel
from llmserve.triton.base import ModelState, ModelVersion, load_failures

_SEE_THE_LOG = "it failed to load, and the server's log says why"


class VersionState(NamedTuple):
    """Describes a version that one replica's Triton has loaded."""

    tensor: TensorModel
    takes_text: bool = False
    text: TextModel | None = None
    """A version that takes text has neither this nor an `error` until it has been probed."""
    error: Exception | None = None
    is_step: bool = False
    """It is a step of another text model, and so is left out of /v1/models."""


@dataclass(frozen=True)
class ReplicaState:
    name: str
    index: Sequence[ModelState]
    versions: Mapping[ModelVersion, VersionState]


@dataclass
class RepositoryState:
    rollouts: dict[str, Rollout] = field(default_factory=dict)
    rollout_errors: dict[str, str] = field(default_factory=dict)
    public_names: dict[str, list[str]] = field(default_factory=dict)
    """These are the names that each family would answer to, if it were loaded."""
    unloadable: dict[str, str] = field(default_factory=dict)
    """These models were never given to Triton, for these reasons."""


@dataclass
class RoutingTable:
    """Holds every route. `by_name` and `listed` are keyed by public name, the rest by family."""

    text: dict[str, Route[TextModel]] = field(default_factory=dict)
    by_name: dict[str, Route[TextModel]] = field(default_factory=dict)
    """Every name that a request can give: aliases, adapters and `NAME@VERSION` are among them."""
    listed: dict[str, TextModel] = field(default_factory=dict)
    kserve: dict[str, Route[TensorModel]] = field(default_factory=dict)
    """Every loaded family is here, because KServe's metadata routes describe text models too."""
    tensor: dict[str, Route[TensorModel]] = field(default_factory=dict)
    """These are the families in `kserve` that clients can call with tensors."""
    unavailable: dict[str, str] = field(default_factory=dict)
    """These families should be served and are not. Clients may see the reasons."""
    public_names: dict[str, list[str]] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    """These are for the operator's log, and may hold paths."""
    expected: set[str] = field(default_factory=set)
    """These families have been served, and were not unloaded on purpose."""


def build_routes(
    replicas: Sequence[ReplicaState],
    repository: RepositoryState,
    previous: RoutingTable,
    now: float,
    lora_separator: str | None = None,
) -> RoutingTable:
    """Returns the next table. `previous` tells what has gone missing, and who had a name first."""
    rows = [row for replica in replicas for row in replica.index]
    unloaded = {family_of(r.name) for r in rows if r.state == "UNLOADING" or r.reason == "unloaded"}
    table = RoutingTable(
        public_names=repository.public_names | previous.public_names,
        errors=dict(_errors(replicas, repository, now)),
        expected={*previous.expected, *previous.text, *previous.tensor} - unloaded,
    )
    reasons = dict.fromkeys(sorted(table.expected), "its Triton has lost it")
    reasons |= {family_of(n): _SEE_THE_LOG for n in load_failures(rows) | repository.unloadable}
    reasons |= {family_of(row.name): "it is loading" for row in rows if row.state == "LOADING"}

    families: dict[str, list[VersionState]] = defaultdict(list)
    for replica in replicas:
        for model, state in replica.versions.items():
            families[family_of(model.name)].append(state)
    # A model that is down keeps its names, so that its clients never get an adapter instead.
    reserved = _reserved_names(families, lora_separator).union(
        reasons, table.public_names, *table.public_names.values()
    )
    for family in sorted(families, key=lambda family: (family not in previous.text, family)):
        states = families[family]
        try:
            table.kserve[family] = _route(family, [s.tensor for s in states], [], repository, now)
        except CannotServe as error:
            reasons.setdefault(family, str(error))
        try:
            if texts := [state for state in states if state.takes_text]:
                route = _text_route(family, texts, repository, now)
                is_hidden = all(state.is_step for state in texts)
                _add_names(table, route, lora_separator, reserved, is_hidden)
        except CannotServe as error:
            reasons[family] = str(error)

    table.listed = dict(sorted(table.listed.items(), key=lambda i: table.by_name[i[0]].family))
    table.tensor = {
        family: route
        for family, route in sorted(table.kserve.items())
        if route.live_model.any_backend.takes_calls
    }
    served = {*table.text, *table.tensor}
    table.unavailable = {family: why for family, why in reasons.items() if family not in served}
    return table


def _text_route(
    family: str, states: Sequence[VersionState], repository: RepositoryState, now: float
) -> Route[TextModel]:
    if models := [state.text for state in states if state.text]:
        return _route(family, models, [state.tensor.version for state in states], repository, now)
    error = next((state.error for state in states if state.error), None)
    if isinstance(error, CannotServe):
        raise CannotServe(str(error))
    raise CannotServe(_SEE_THE_LOG if error else "it is loading")


def _route(
    family: str, models: list[ModelT], loaded: list[int], stored: RepositoryState, now: float
) -> Route[ModelT]:
    """Splits traffic as the family's rollout says. `loaded` includes versions yet to be probed."""
    if family in stored.rollout_errors and family not in stored.rollouts:
        raise CannotServe(_SEE_THE_LOG)
    versions: dict[int, list[ModelT]] = {}
    for model in dict.fromkeys(models):
        versions.setdefault(model.version, []).append(model)
    rollout = stored.rollouts.get(family) or Rollout(live=max(versions))
    choices: list[int | None] = [rollout.live]
    if rollout.share:  # The candidate has passed its smoke test, so it can stand in.
        choices.append(rollout.candidate)
    if rollout.live in loaded:  # Another frontend has promoted it, and this one is catching up.
        choices.append(rollout.previous)
    live = next((version for version in choices if version in versions), None)
    if live is None:
        raise CannotServe(f"its promoted version, {rollout.live}, is not loaded")
    if rollout.share and now < rollout.until:
        return Route(family, versions, live, rollout.candidate, rollout.share)
    return Route(family, versions, live)


def _add_names(
    table: RoutingTable,
    route: Route[TextModel],
    separator: str | None,
    reserved: set[str],
    is_hidden: bool,
) -> None:
    taken = reserved | table.listed.keys()
    family = route.family
    table.public_names[family] = route.live_model.card.names
    names = [] if is_hidden else [name for name, _ in _named(route, route.live, separator, taken)]
    if clash := next((n for n in names if n in table.listed or names.count(n) > 1), None):
        table.errors[family] = f"another model is already served as '{clash}'"
        table.public_names[family] = []
        raise CannotServe(table.errors[family])

    versions: dict[str, dict[int, Sequence[TextModel]]] = defaultdict(dict)
    for version, models in route.versions.items():
        for name, named in [(family, models), *_named(route, version, separator, taken)]:
            versions[name][version] = named
    routes: dict[str, Route[TextModel]] = {}
    for name, found in versions.items():
        routes |= {f"{name}@{v}": Route(family, {v: models}, v) for v, models in found.items()}
        if route.live in found:
            routes[name] = replace(route, versions=found)
    # A name in /v1/models is never shadowed by one that is not.
    table.by_name |= {name: found for name, found in routes.items() if name not in table.listed}
    table.listed |= {name: routes[name].live_model for name in names}
    table.text[family] = route


def _named(
    route: Route[TextModel], version: int, separator: str | None, taken: Container[str]
) -> Iterator[tuple[str, Sequence[TextModel]]]:
    """Yields a version's public names and its adapters' names, each with its models."""
    models = route.versions[version]
    yield from ((name, models) for name in models[0].card.names)
    served = [(model, dict.fromkeys(model.adapters)) for model in models]
    for adapter in dict.fromkeys(adapter for _, adapters in served for adapter in adapters):
        name = adapter_name(models[0], adapter, separator)
        # An adapter that was loaded at run time gives way, so that it never takes a model down.
        if name not in taken or any(adapter in model.card.adapters for model in models):
            yield name, [m.with_adapter(adapter) for m, adapters in served if adapter in adapters]


def adapter_name(model: TextModel, adapter: str, separator: str | None) -> str:
    """Returns the name by which clients call one of a model's adapters."""
    return f"{model.name}{separator}{adapter}" if separator else adapter


def _reserved_names(families: Mapping[str, list[VersionState]], separator: str | None) -> set[str]:
    """Returns the names of the loaded models, and of the adapters that they were packaged with."""
    names = set(families)
    for model in (state.text for states in families.values() for state in states if state.text):
        names.update(model.card.names)
        packaged = set(model.card.adapters).intersection(model.adapters)
        names.update(adapter_name(model, adapter, separator) for adapter in packaged)
    return names


def _errors(
    replicas: Sequence[ReplicaState], repository: RepositoryState, now: float
) -> Iterator[tuple[str, str]]:
    yield from (repository.unloadable | repository.rollout_errors).items()
    for replica in replicas:
        yield from load_failures(replica.index).items()
        for model, state in replica.versions.items():
            if state.error:
                yield model.name, str(state.error) or repr(state.error)
        for family, rollout in repository.rollouts.items():
            loaded = {int(v) for name, v in replica.versions if family_of(name) == family}
            if loaded and rollout.live not in loaded and now >= rollout.until:
                advice = f"it lacks version {rollout.live}, which is the live one"
                yield f"{family} on {replica.name}", advice

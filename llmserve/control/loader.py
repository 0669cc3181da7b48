"""Turns a version that a replica's Triton has loaded into a model that clients can call."""

import asyncio
import hashlib
from dataclasses import dataclass, replace
from typing import Any, Generic
from weakref import WeakValueDictionary

import msgspec

from llmserve.backends.base import Backend, CannotServe
from llmserve.backends.cards import card_from_files
from llmserve.backends.loaded import LoadedModel, PipelineParts
from llmserve.backends.recognition import connect
from llmserve.backends.steps import StepBackend
from llmserve.backends.tensors import TensorBackend
from llmserve.errors import UsageError
from llmserve.logs import log
from llmserve.memory import release_free_memory
from llmserve.metrics.sources import ReadMetrics
from llmserve.protocol.card import ModelCard
from llmserve.repository.layout import family_of
from llmserve.repository.parser_names import reasoning_parser_error
from llmserve.repository.profile import Profile
from llmserve.repository.profiles import Profiles
from llmserve.retrieval.catalogue import Catalogue
from llmserve.routing.balancer import BalancerOptions
from llmserve.routing.pool import BackendT, Member
from llmserve.routing.route import ModelT
from llmserve.routing.tensor_model import TensorModel
from llmserve.routing.text_model import PromptOptions, TextModel
from llmserve.triton.base import ModelVersion, Triton

_PROMPT_FIELDS = {"tool_call_parser", "reasoning_parser", "default_chat_template_kwargs"}


@dataclass(frozen=True)
class Replica:
    """Describes one Triton that serves this frontend, whether llmserve started it or not."""

    name: str
    """This is its address. Frontends route alike only if they all write it the same way."""
    triton: Triton
    metrics: ReadMetrics | None = None


@dataclass(frozen=True)
class PoolMembership(Generic[ModelT, BackendT]):
    """Records one replica's membership of a model's pool."""

    model: ModelT
    member: Member[BackendT]

    @property
    def backend(self) -> BackendT:
        return self.member.backend


class ModelLoader:
    """Replicas that describe a version alike share one model, and so one tokenizer and one pool."""

    def __init__(
        self, profiles: Profiles, prompt_options: PromptOptions, balancing: BalancerOptions
    ) -> None:
        self.profiles = profiles
        self._prompt_options = prompt_options
        self._balancing = balancing
        self._text_models: WeakValueDictionary[object, TextModel] = WeakValueDictionary()
        self._tensor_models: WeakValueDictionary[object, TensorModel] = WeakValueDictionary()
        self._building: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()

    @property
    def catalogues(self) -> list[Catalogue]:
        return [model.catalogue for model in self._text_models.values() if model.catalogue]

    def join_as_tensor_model(
        self, replica: Replica, loaded: LoadedModel
    ) -> PoolMembership[TensorModel, TensorBackend]:
        key = family_of(loaded.model.name), int(loaded.model.version)
        model = self._tensor_models.setdefault(key, TensorModel(*key))
        backend = TensorBackend(replica.name, replica.triton, loaded, self._balancing.stall_seconds)
        return PoolMembership(model, model.pool.add(replica.name, backend))

    async def join_as_text_model(
        self, replica: Replica, loaded: LoadedModel, parts: PipelineParts
    ) -> PoolMembership[TextModel, Backend]:
        name, defaults = loaded.model.name, self.profiles.defaults
        steps = [(p.model.name, p.signature.parameters) for p in (*parts.others, *parts.cores)]
        profile = await asyncio.to_thread(
            self.profiles.of, *loaded.model, loaded.signature.parameters, steps
        )
        if defaults.tokenizer not in (None, profile.tokenizer):
            log.info("%s: keeps its own tokenizer, in place of --tokenizer", name)
        backend = await connect(replica.triton, loaded, parts, profile)
        try:
            if isinstance(backend, StepBackend):
                profile = self._profile_of_own_engine(backend.card, name)
            card = msgspec.msgpack.encode(backend.card, order="deterministic")
            key = loaded.model, hashlib.sha256(card).digest(), profile.model_dump_json()
            # Replicas are probed together, and each would otherwise build a tokenizer of its own.
            async with self._building.setdefault(key, asyncio.Lock()):
                if not (model := self._text_models.get(key)):
                    built = asyncio.to_thread(self._build, backend.card, loaded.model, profile)
                    model = self._text_models[key] = await built
        except BaseException:
            backend.close()
            raise
        return PoolMembership(model, model.pool.add(replica.name, backend))

    def _build(self, card: ModelCard, stored: ModelVersion, profile: Profile) -> TextModel:
        defaults, template = self.profiles.defaults, None
        if profile.chat_template:
            template = profile.chat_template.read_text("utf-8-sig")
        elif defaults.tokenizer and not card.tokenizer.chat_template:
            limited = defaults.updated(Profile(context_length=card.context_length))
            template = card_from_files(limited, card.engine).tokenizer.chat_template
        card = msgspec.structs.replace(
            card,
            names=[*profile.names, *profile.aliases],
            context_length=min(card.context_length, profile.context_length or card.context_length),
            tokenizer=card.tokenizer.with_template(template) if template else card.tokenizer,
        )
        own: dict[str, Any] = profile.model_dump(include=_PROMPT_FIELDS, exclude_none=True)
        options = replace(self._prompt_options, **own)
        try:
            model = TextModel(card, int(stored.version), options, self._balancing)
        except UsageError as error:
            raise CannotServe(str(error)) from error
        model.vocabulary.accelerate()
        release_free_memory()
        if formats := model.formats:
            log.info("%s: %s", model.name, formats)
            if formats.warning:
                log.warning("%s: %s", model.name, formats.warning)
        for name in options.default_chat_template_kwargs:
            if not any(name in template.variable_names for template in model.templates or ()):
                log.warning("%s: its chat template has no variable '%s' to set", model.name, name)
        if repository := self.profiles.repository:
            model.catalogue = Catalogue(repository / stored.name / stored.version, model.vocabulary)
        return model

    def _profile_of_own_engine(self, card: ModelCard, name: str) -> Profile:
        """llmserve's engines report their own tokenizer and adapters, which nothing overrides."""
        configured = self.profiles.configured(name)
        if fields := configured.model_fields_set & {"tokenizer", "adapters", "grammar_backend"}:
            reason = f"its engine reports its own {min(fields)}, so the config file must not"
            raise CannotServe(reason)
        if error := reasoning_parser_error(card.reasoning_parser):
            raise CannotServe(error)
        reported = Profile(names=card.names, reasoning_parser=card.reasoning_parser)
        return reported.updated(self.profiles.defaults).updated(configured)

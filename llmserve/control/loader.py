"""From a model that Triton has loaded to one that clients can call."""

import asyncio
import hashlib
import logging
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import msgspec

from llmserve.backends.base import Backend, CannotServe
from llmserve.backends.cards import card_from_files
from llmserve.backends.neighbours import LoadedModel, PipelineParts
from llmserve.backends.recognition import connect
from llmserve.backends.steps import StepBackend
from llmserve.control.replica import Replica
from llmserve.repository.profile import Profile
from llmserve.repository.profiles import Profiles
from llmserve.retrieval.catalogue import Catalogue
from llmserve.routing.pool import PoolPolicy, ReplicaPool
from llmserve.routing.text_model import PromptOptions, TextModel
from llmserve.triton.base import ModelVersion

log = logging.getLogger("llmserve")


class Offer(NamedTuple):
    model: TextModel
    backend: Backend
    """One replica's. It is in the model's pool until it is withdrawn."""

    def withdraw(self) -> None:
        self.model.backend.remove(self.backend)


class ModelLoader:
    """Replicas that describe a version alike share one `TextModel`, and so one tokenizer."""

    def __init__(
        self, profiles: Profiles, prompt_options: PromptOptions, policy: PoolPolicy
    ) -> None:
        self.profiles = profiles
        self._prompt_options = prompt_options
        self.policy = policy
        self._models: WeakValueDictionary[object, TextModel] = WeakValueDictionary()

    @property
    def catalogues(self) -> list[Catalogue]:
        return [model.catalogue for model in self._models.values() if model.catalogue]

    def profile_of(self, loaded: LoadedModel, parts: PipelineParts) -> Profile:
        inner = [(p.model.name, p.signature.parameters) for p in (*parts.others, *parts.cores)]
        return self.profiles.of(*loaded.model, loaded.signature.parameters, inner)

    async def offer(self, replica: Replica, loaded: LoadedModel, parts: PipelineParts) -> Offer:
        name, for_all = loaded.model.name, self.profiles.for_all
        profile = await asyncio.to_thread(self.profile_of, loaded, parts)
        if for_all.tokenizer not in (None, profile.tokenizer):
            log.info("%s: keeps its own tokenizer, in place of --tokenizer", name)
        backend = await connect(replica.triton, loaded, parts, profile)
        try:
            if isinstance(backend, StepBackend):
                profile = _over_own_card(backend, for_all, self.profiles.stated(name))
            card = msgspec.msgpack.encode(backend.card, order="deterministic")
            key = loaded.model, hashlib.sha256(card).digest(), profile.model_dump_json()
            pool = ReplicaPool(backend.card, self.policy)
            model = self._models.get(key) or self._models.setdefault(
                key, await asyncio.to_thread(self._served, pool, loaded.model, profile)
            )
        except BaseException:
            backend.close()
            raise
        model.backend.add(replica.name, backend)
        return Offer(model, backend)

    def _served(self, pool: ReplicaPool, stored: ModelVersion, profile: Profile) -> TextModel:
        card, for_all = pool.card, self.profiles.for_all
        template = None
        if profile.chat_template:
            template = profile.chat_template.read_text("utf-8-sig")
        elif for_all.tokenizer and not card.tokenizer.chat_template:
            limited = for_all.updated(Profile(context_length=card.context_length))
            template = card_from_files(limited, card.engine).tokenizer.chat_template
        parsers: dict[str, Any] = profile.model_dump(
            include={"tool_call_parser", "reasoning_parser"}, exclude_none=True
        )
        model = TextModel(
            pool,
            replace(self._prompt_options, chat_template=template, **parsers),
            int(stored.version),
            names=[*profile.names, *profile.aliases],
            context_length=min(card.context_length, profile.context_length or card.context_length),
        )
        if repository := self.profiles.repository:
            model.catalogue = Catalogue(repository / stored.name / stored.version, model.vocabulary)
        return model


def _over_own_card(backend: Backend, for_all: Profile, stated: Profile) -> Profile:
    """Our engines report their tokenizer, context and adapters, and those cannot be otherwise."""
    card = backend.card
    for name in sorted(stated.model_fields_set & {"tokenizer", "adapters", "grammar_backend"}):
        raise CannotServe(f"its engine reports its own {name}, so the config file must not")
    return Profile(names=card.names).updated(for_all).updated(stated)

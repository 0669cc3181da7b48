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
from llmserve.backends.neighbours import Loaded, Parts
from llmserve.backends.pool import Pool, PoolPolicy
from llmserve.backends.recognition import connect
from llmserve.backends.steps import StepBackend
from llmserve.repository.profile import Profile
from llmserve.serving.model import Prompting, ServedModel
from llmserve.serving.profiles import Profiles
from llmserve.serving.replica import Replica
from llmserve.serving.shelf import Shelf
from llmserve.triton.base import ModelVersion

log = logging.getLogger("llmserve")


class Offer(NamedTuple):
    model: ServedModel
    backend: Backend
    """One replica's. It is in the model's pool until it is withdrawn."""

    def withdraw(self) -> None:
        self.model.backend.remove(self.backend)


class Offering:
    """Replicas that describe a version alike share one `ServedModel`, and so one tokenizer."""

    def __init__(self, profiles: Profiles, prompting: Prompting, policy: PoolPolicy) -> None:
        self.profiles = profiles
        self._prompting = prompting
        self.policy = policy
        self._models: WeakValueDictionary[object, ServedModel] = WeakValueDictionary()

    @property
    def shelves(self) -> list[Shelf]:
        return [model.shelf for model in self._models.values() if model.shelf]

    def profile_of(self, loaded: Loaded, parts: Parts) -> Profile:
        inner = [(p.model.name, p.signature.parameters) for p in (*parts.others, *parts.cores)]
        return self.profiles.of(*loaded.model, loaded.signature.parameters, inner)

    async def offer(self, replica: Replica, loaded: Loaded, parts: Parts) -> Offer:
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
            pool = Pool(backend.card, self.policy)
            model = self._models.get(key) or self._models.setdefault(
                key, await asyncio.to_thread(self._served, pool, loaded.model, profile)
            )
        except BaseException:
            backend.close()
            raise
        model.backend.add(replica.name, backend)
        return Offer(model, backend)

    def _served(self, pool: Pool, stored: ModelVersion, profile: Profile) -> ServedModel:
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
        model = ServedModel(
            pool,
            replace(self._prompting, chat_template=template, **parsers),
            int(stored.version),
            names=[*profile.names, *profile.aliases],
            context_length=min(card.context_length, profile.context_length or card.context_length),
        )
        if repository := self.profiles.repository:
            model.shelf = Shelf(repository / stored.name / stored.version, model.vocabulary)
        return model


def _over_own_card(backend: Backend, for_all: Profile, stated: Profile) -> Profile:
    """Our engines report their tokenizer, context and adapters, and those cannot be otherwise."""
    card = backend.card
    for name in sorted(stated.model_fields_set & {"tokenizer", "adapters", "grammar_backend"}):
        raise CannotServe(f"its engine reports its own {name}, so the config file must not")
    return Profile(names=card.names).updated(for_all).updated(stated)

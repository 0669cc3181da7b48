"""From a model that Triton has loaded to one that clients can call."""

import asyncio
import logging
from dataclasses import replace
from typing import Any

from llmserve.backends.base import Backend, CannotServe
from llmserve.backends.cards import card_from_files
from llmserve.backends.neighbours import Loaded, Parts
from llmserve.backends.recognition import connect
from llmserve.backends.steps import StepBackend
from llmserve.repository.profile import Profile
from llmserve.serving.model import Prompting, ServedModel
from llmserve.serving.profiles import Profiles
from llmserve.triton.base import Triton

log = logging.getLogger("llmserve")


def profile_of(loaded: Loaded, parts: Parts, profiles: Profiles) -> Profile:
    inner = [(part.model.name, part.signature.parameters) for part in (*parts.others, *parts.cores)]
    return profiles.of(*loaded.model, loaded.signature.parameters, inner)


async def offer(
    triton: Triton, loaded: Loaded, parts: Parts, profiles: Profiles, prompting: Prompting
) -> ServedModel:
    profile = await asyncio.to_thread(profile_of, loaded, parts, profiles)
    if profiles.for_all.tokenizer not in (None, profile.tokenizer):
        log.info("%s: keeps its own tokenizer, in place of --tokenizer", loaded.model.name)
    backend = await connect(triton, loaded, parts, profile)
    try:
        if isinstance(backend, StepBackend):
            stated = profiles.stated(loaded.model.name)
            profile = _over_own_card(backend, profiles.for_all, stated)
        return await asyncio.to_thread(_served, backend, profile, profiles.for_all, prompting)
    except BaseException:
        backend.close()
        raise


def _over_own_card(backend: Backend, for_all: Profile, stated: Profile) -> Profile:
    """Our engines report their tokenizer, context and adapters, and those cannot be otherwise."""
    card = backend.card
    for name in sorted(stated.model_fields_set & {"tokenizer", "adapters", "grammar_backend"}):
        raise CannotServe(f"its engine reports its own {name}, so the config file must not")
    return Profile(names=card.names).updated(for_all).updated(stated)


def _served(
    backend: Backend, profile: Profile, for_all: Profile, prompting: Prompting
) -> ServedModel:
    card = backend.card
    template = None
    if profile.chat_template:
        template = profile.chat_template.read_text("utf-8-sig")
    elif for_all.tokenizer and not card.tokenizer.chat_template:
        limited = for_all.updated(Profile(context_length=card.context_length))
        template = card_from_files(limited, card.engine).tokenizer.chat_template
    parsers: dict[str, Any] = profile.model_dump(
        include={"tool_call_parser", "reasoning_parser"}, exclude_none=True
    )
    return ServedModel(
        backend,
        replace(prompting, chat_template=template, **parsers),
        names=[*profile.names, *profile.aliases],
        context_length=min(card.context_length, profile.context_length or card.context_length),
    )

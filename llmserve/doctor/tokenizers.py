"""Checks that a model has a tokenizer and a chat template."""

import functools
from collections.abc import Iterator
from pathlib import Path

from llmserve.doctor.findings import Finding, warning
from llmserve.errors import RepositoryError
from llmserve.repository.profile import Profile
from llmserve.repository.source import (
    file_of,
    is_in_object_store,
    json_of,
    read_tokenizer,
    resolve_source,
)

_CONVERTIBLE = ("tokenizer.model", "vocab.json", "vocab.txt", "tekken.json", "tiktoken.model")


def check_tokenizer(profile: Profile, *, ask_hub: bool) -> Iterator[Finding]:
    source, revision = profile.tokenizer, profile.tokenizer_revision
    if profile.chat_template and not profile.chat_template.is_file():
        yield Finding(f"its chat template {profile.chat_template} does not exist")
    if not source:
        yield Finding("it names no tokenizer that exists here: give one with --tokenizer")
        return
    if is_in_object_store(source):
        return
    if not Path(source).is_dir():
        if not (ask_hub or Path(source).is_absolute()):
            return
        try:
            resolve_source(source, revision)
        except RepositoryError as error:
            yield Finding(str(error))
            return
    find = functools.partial(file_of, source, revision=revision)
    if not (definition := find("tokenizer.json")):
        advice = "add the model's own, or name another source with --tokenizer"
        if other := next(filter(find, _CONVERTIBLE), None):
            yield warning(
                f"{source} has no tokenizer.json, so its {other} is converted at load:"
                f" if that fails, {advice}"
            )
        else:
            yield Finding(f"{source} has no tokenizer.json: {advice}")
        return
    read_tokenizer(definition)
    if not (
        profile.chat_template
        or json_of(source, "tokenizer_config.json", revision).get("chat_template")
        or any(map(find, ("chat_template.jinja", "chat_template.json", "modules.json")))
    ):
        yield warning(
            f"{source} has no chat template, so only completions will work: give --chat-template"
        )

"""Whether a model has a tokenizer and a chat template."""

from collections.abc import Iterator
from pathlib import Path

from llmserve.doctor.findings import Finding, warning
from llmserve.repository.errors import RepositoryError
from llmserve.repository.profile import Profile
from llmserve.repository.reader import settings_in
from llmserve.repository.source import file_of, read_tokenizer, resolve_source

_CONVERTIBLE = ("tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")


def check_tokenizer(profile: Profile, *, ask_hub: bool) -> Iterator[Finding]:
    source, revision = profile.tokenizer, profile.tokenizer_revision
    if profile.chat_template and not profile.chat_template.is_file():
        yield Finding(f"its chat template {profile.chat_template} does not exist")
    if not source:
        yield Finding("it names no tokenizer that exists here: give one with --tokenizer")
        return
    if not Path(source).is_dir():
        if not (ask_hub or Path(source).is_absolute()):
            return
        try:
            resolve_source(source, revision)
        except RepositoryError as error:
            yield Finding(str(error))
            return

    def has(name: str) -> Path | None:
        return file_of(source, name, revision)

    if not (definition := has("tokenizer.json")):
        advice = "add the model's own, or name another source with --tokenizer"
        yield Finding(f"{source} has no tokenizer.json: {advice}", not any(map(has, _CONVERTIBLE)))
        return
    read_tokenizer(definition)
    settings = has("tokenizer_config.json")
    if not (
        profile.chat_template
        or (settings and settings_in(settings).get("chat_template"))
        or any(map(has, ("chat_template.jinja", "chat_template.json", "modules.json")))
    ):
        yield warning(
            f"{source} has no chat template, so only completions will work: give --chat-template"
        )

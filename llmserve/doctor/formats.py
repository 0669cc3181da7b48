"""Finds how a model writes tool calls and reasoning, as the server will when it loads the model."""

from collections.abc import Iterator

import msgspec

from llmserve.doctor.findings import Finding, note, warning
from llmserve.errors import UsageError
from llmserve.repository.profile import Profile

# The samples that are rendered need some context, and the model's own length does not matter.
_CONTEXT_LENGTH = 2**15


def check_formats(profile: Profile) -> Iterator[Finding]:
    # These take seconds to import, and the other checks do without them.
    from llmserve.backends.base import CannotServe
    from llmserve.backends.cards import card_from_files
    from llmserve.chat.template import load_templates
    from llmserve.tokenization.vocabulary import Vocabulary

    parsers = profile.tool_call_parser or "auto", profile.reasoning_parser or "auto"
    try:
        card = card_from_files(profile.updated(Profile(context_length=_CONTEXT_LENGTH)), "")
    except CannotServe as error:
        yield warning(f"its formats are unknown, because {error}")
        return
    if profile.chat_template and (template := profile.chat_template.read_text("utf-8-sig")):
        card = msgspec.structs.replace(card, tokenizer=card.tokenizer.with_template(template))
    try:
        templates = load_templates(card, Vocabulary(card), *parsers)
    except UsageError as error:
        yield Finding(str(error))
        return
    if templates:
        choice = templates.for_tools.choice
        yield note(str(choice))
        if choice.warning:
            yield warning(choice.warning)

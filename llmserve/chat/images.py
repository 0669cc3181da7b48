"""Puts a conversation's images where its chat template will show them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from llmserve.chat.conversation import Message


def with_placeholders(messages: Sequence[Message], placeholders: Sequence[str]) -> list[Message]:
    """Writes each image's placeholder into the text, for a template that takes no image parts."""
    unused = iter(placeholders)

    def written(message: Message) -> Message:
        if not message.images:
            return message
        lines, start = [], 0
        for offset, _ in message.images:
            lines += [message.content[start:offset], next(unused)]
            start = offset
        content = "\n".join(filter(None, [*lines, message.content[start:]]))
        return replace(message, content=content, images=())

    return list(map(written, messages))


def with_result_images_from_user(messages: Sequence[Message]) -> list[Message]:
    """Moves the images in a turn's tool results to a user's message straight after them."""
    moved: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        if are_results and (images := [image for result in run for _, image in result.images]):
            run = [replace(result, images=()) for result in run]
            run.append(Message("user", "", images=tuple((0, image) for image in images)))
        moved += run
    return moved

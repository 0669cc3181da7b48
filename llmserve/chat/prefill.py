"""Ends a prompt inside the conversation's last message, for the model to continue."""

import secrets
from dataclasses import replace

from llmserve.chat.conversation import Message
from llmserve.chat.formats.description import OutputSpec, ReplyFormat
from llmserve.chat.formats.parser import ParsedReply

# This is appended to the last message, and the rendered prompt is cut where it appears.
_CUT = secrets.token_hex(12)


def marked(message: Message, reply_format: ReplyFormat) -> Message:
    """Marks the end of the message. If it has no text yet, that is the end of its reasoning."""
    reasoning = reply_format.reasoning if message.role == "assistant" else None
    if reasoning and message.reasoning and not message.content:
        return replace(message, reasoning=message.reasoning + _CUT)
    content = message.content + _CUT
    if reasoning and not message.reasoning and content.lstrip().startswith(reasoning.open.strip()):
        reply = ParsedReply.of(OutputSpec(ReplyFormat(reasoning=reasoning), "start"), content)
        return replace(message, content=reply.content, reasoning=reply.reasoning)
    return replace(message, content=content)


def cut(text: str) -> str | None:
    """Returns the text before the mark, or None if a chat template has left the mark out."""
    before, mark, _ = text.rpartition(_CUT)
    return before if mark else None

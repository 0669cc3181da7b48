"""Ends a prompt inside the conversation's last message, for the model to continue."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace

from llmserve.chat.conversation import Message
from llmserve.chat.formats.description import OutputSpec, ReplyFormat, Start
from llmserve.chat.formats.parser import ParsedReply
from llmserve.protocol.tasks import Image

# This is appended to the last message, and the rendered prompt is cut where it appears.
_CUT = secrets.token_hex(12)

_Images = tuple[Image, ...]


def unfinished_text(
    messages: Sequence[Message],
    reply: ReplyFormat,
    render: Callable[..., tuple[str, _Images]],
    escape: Callable[[str], str],
) -> tuple[str, _Images, Start] | None:
    """Returns None if the template cannot show the last message. `render` applies the template."""
    *earlier, last = messages
    last, markers = _marked(last, reply), reply.reasoning
    thought, answer = escape(last.reasoning or "") if markers else "", escape(last.content)
    if answer:
        text, images = render(*earlier, last, for_reply=False)
        without_thought = replace(last, reasoning=None)
        if not thought or text != render(*earlier, without_thought, for_reply=False)[0]:
            before, found, _ = text.rpartition(answer.strip())
            if markers and found and reply.start_after(before) == "reasoning":
                # Nemotron's template takes a last message for reasoning.
                text = before + markers.close + answer
            return (text.rpartition(_CUT)[0], images, "content") if _CUT in text else None
    if not (earlier and markers and thought):
        return None
    # History cannot end inside reasoning, and many templates leave reasoning out of it.
    text, images = render(*earlier, for_reply=True)
    if (start := reply.start_after(text)) not in ("start", "reasoning"):
        return None
    text += markers.open * (start == "start") + thought + markers.close
    text += "".join(reply.content_open[:1]) + answer
    return text.rpartition(_CUT)[0], images, "content" if answer else "reasoning"


def _marked(message: Message, reply: ReplyFormat) -> Message:
    """Marks the end of the message. If it has no text yet, that is the end of its reasoning."""
    markers = reply.reasoning if message.role == "assistant" else None
    if markers and message.reasoning and not message.content:
        return replace(message, reasoning=message.reasoning + _CUT)
    content = message.content + _CUT
    if markers and not message.reasoning and content.lstrip().startswith(markers.open.strip()):
        parsed = ParsedReply.of(OutputSpec(ReplyFormat(reasoning=markers), "start"), content)
        return replace(message, content=parsed.content, reasoning=parsed.reasoning)
    return replace(message, content=content)

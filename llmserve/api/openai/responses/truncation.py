"""Drops the oldest turns of a conversation until it fits the context, for `truncation: auto`."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate

from llmserve.chat.conversation import Message
from llmserve.inference.chat import Chat, prepare_chat
from llmserve.inference.job import GenerationOptions, Job
from llmserve.protocol.errors import ContextExceeded
from llmserve.routing.text_model import TextModel

# A request that sets no limit is left this much room for its reply, or a quarter of the context.
_REPLY_TOKENS = 4096
_INSTRUCTIONS = ("system", "developer")


def prepare_truncated(model: TextModel, chat: Chat, options: GenerationOptions) -> Job:
    """Raises `ContextExceeded` only if the instructions and the last turn do not fit."""
    context = model.card.context_length
    default = min(model.prompt_options.default_max_tokens or _REPLY_TOKENS, context // 4)
    room = context - (options.max_tokens or default)

    def prepare(cut: int) -> Job:
        return prepare_chat(model, replace(chat, messages=kept(chat.messages, cut)), options)

    @cache
    def prepared(cut: int) -> Job | None:
        try:
            return prepare(cut)
        except ContextExceeded:
            return None

    def fitting(cut: int, limit: int) -> Job | None:
        job = prepared(cut)
        return job if job and len(job.tasks[0].prompt) <= limit else None

    if whole := fitting(0, room):
        return whole
    # At about four bytes to a token, each step drops an eighth of the room.
    cuts = spaced_cuts(chat.messages, room // 2)
    # If no cut leaves the room that the request did not ask for, the prompt only has to fit.
    limit = room if options.max_tokens or fitting(cuts[-1], room) else context
    first = bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: bool(fitting(cut, limit)))
    return prepared(cuts[first]) or prepare(cuts[first])


def kept(messages: Sequence[Message], cut: int) -> list[Message]:
    """Drops what is before `cut`, except instructions and the question that is being answered."""
    question: set[int] = set()  # It may be several user messages in a row.
    for index, message in reversed([*enumerate(messages[: cut + 1])]):
        if message.role == "user":
            question.add(index)
        elif question and message.role not in _INSTRUCTIONS:
            break
    return [
        message
        for index, message in enumerate(messages)
        if index >= cut or message.role in _INSTRUCTIONS or index in question
    ]


def spaced_cuts(messages: Sequence[Message], step_bytes: int) -> list[int]:
    """Returns places to cut that are at least a step apart, and then the last place of all.

    They are counted from the start, so later turns do not move them. A conversation is then cut
    at the same place for several turns, and its prompt stays in the engine's prefix cache.
    """
    offsets = [0, *accumulate(map(_size, messages))]
    spaced, last = [0], 0
    for last in _cuts(messages):
        if offsets[last] - offsets[spaced[-1]] >= step_bytes:
            spaced.append(last)
    return spaced if spaced[-1] == last else [*spaced, last]


def _cuts(messages: Sequence[Message]) -> Iterator[int]:
    """Yields each place where a turn starts, unless it lies between a call and its result."""
    called_at: dict[str | None, int] = {}
    last_result: dict[int, int] = {}
    for index, message in enumerate(messages):
        called_at |= {call.id: index for call in message.tool_calls}
        if message.role == "tool" and message.tool_call_id in called_at:
            last_result[called_at[message.tool_call_id]] = index
    open_until, previous = -1, ""
    for index, message in enumerate(messages):
        if message.role in _INSTRUCTIONS:
            continue
        # In an agent's loop, each round of calls is a turn, though the user says nothing.
        is_next_round = previous == "tool" and message.tool_calls
        is_next_question = message.role == "user" and previous != "user"
        if index > open_until and (is_next_round or is_next_question):
            yield index
        open_until, previous = max(open_until, last_result.get(index, -1)), message.role


def _size(message: Message) -> int:
    # Reasoning is left out, because templates show that of only the latest turns.
    return len(message.content.encode()) + sum(len(call.arguments) for call in message.tool_calls)

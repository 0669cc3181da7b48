"""Pairs tool results with their calls by id, for chat templates that pair them by position."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from llmserve.chat.conversation import Message


@dataclass
class _Turn:
    """Holds the assistant's consecutive messages, and all that follows them until the next."""

    replies: list[Message] = field(default_factory=list)
    results: dict[int, Message] = field(default_factory=dict)
    """Each result is stored under its call's position among the turn's calls."""
    others: list[Message] = field(default_factory=list)


def in_call_order(messages: Sequence[Message]) -> list[Message]:
    """Returns the conversation with each turn's calls followed by their results, in one order."""
    turns = [_Turn()]
    waiting: dict[str | None, deque[tuple[_Turn, int]]] = {}
    for is_assistant, group in groupby(messages, lambda message: message.role == "assistant"):
        if is_assistant:
            turns.append(turn := _Turn(list(group)))
            ids = [call.id for reply in turn.replies for call in reply.tool_calls]
            if not ids:  # Moving a later result above this answer would rewrite what led to it.
                waiting.clear()
            # Some clients use an id again in every turn, or for every call of a turn.
            waiting |= {call_id: deque() for call_id in ids}
            for position, call_id in enumerate(ids):
                waiting[call_id].append((turn, position))
            continue
        for message in group:
            if calls := waiting.get(message.tool_call_id):
                turn, position = calls.popleft()
                turn.results[position] = message
            else:
                turns[-1].others.append(message)
    return [message for turn in turns for message in _paired(turn)]


def _paired(turn: _Turn) -> Iterator[Message]:
    if not turn.results:
        yield from turn.replies + turn.others
        return
    start = 0
    for reply in turn.replies:
        # A call with no result goes last, or it would take the result of the call after it.
        calls = sorted(enumerate(reply.tool_calls, start), key=lambda c: c[0] not in turn.results)
        yield replace(reply, tool_calls=tuple(call for _, call in calls))
        start += len(calls)
    yield from (turn.results[position] for position in sorted(turn.results))
    yield from turn.others

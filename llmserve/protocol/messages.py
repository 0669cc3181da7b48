"""Defines the MessagePack messages that a frontend and an engine exchange through Triton."""

from typing import Annotated

from msgspec import Meta, Raw, Struct, msgpack, structs

from llmserve.protocol.delta import Delta
from llmserve.protocol.tasks import Embed, Task

HEARTBEAT_SECONDS = 0.2


class Describe(Struct, tag=True):
    """The engine answers with its `ModelCard`."""


class Ping(Struct, tag=True):
    """The engine answers with an empty map."""


class ReportAdapters(Struct, tag=True):
    """If its card has `RUNTIME_ADAPTERS`, the engine answers with each instance's report."""


class Start(Struct, tag="Generate", rename={"task": "request"}):
    """Starts a task, whose deltas come back in frames."""

    channel: str
    """This identifies the frontend. Generations on one channel share frames."""
    id: int
    task: Raw
    """`encode_task` makes this. The engine decodes it as the `task_type` of its card."""
    card_checksum: int = 0
    """This is the CRC-32 of the frontend's card. After a reload, ids may mean other tokens."""


class StartBatch(Struct, tag=True):
    """Starts tasks that arrived together. It is sent only if the card `takes_batches`."""

    channel: str
    first_id: int
    """The other tasks have the ids that follow."""
    tasks: Annotated[list[Raw], Meta(min_length=1)]
    card_checksum: int


class Abort(Struct, tag=True):
    """Ends each generation as `cancelled` in a frame. It has no answer, and may be repeated."""

    channel: str
    ids: list[int]


EngineMessage = Describe | Ping | ReportAdapters | Start | StartBatch | Abort


def encode_task(task: Task) -> Raw:
    if isinstance(task, Embed):  # A replica of release 0.1 knows an embedding by these fields.
        return Raw(msgpack.encode(structs.asdict(task) | {"embed": True, "max_tokens": 0}))
    return Raw(msgpack.encode(task))


class Frame(Struct, array_like=True, gc=False):
    """Holds one engine step's deltas, for every generation on a channel.

    Triton keeps order only within a request, and frames answer different ones, so they are
    numbered. A series lasts while one engine has work for the channel.
    """

    series: int
    number: int
    is_last: bool
    deltas: list[tuple[int, Delta]]
    heartbeat: list[int] | None = None
    """This lists every generation that the engine holds, even queued, to show that it is alive."""

"""What a frontend and an engine say to each other through Triton, as MessagePack."""

from msgspec import Raw, Struct, msgpack, structs

from llmserve.protocol.delta import Delta
from llmserve.protocol.tasks import Embed, Task

HEARTBEAT_SECONDS = 0.2


class Describe(Struct, tag=True):
    """Answered with the `ModelCard`."""


class Ping(Struct, tag=True):
    """Answered with an empty map."""


class Start(Struct, tag="Generate", rename={"task": "request"}):
    """Starts a task, whose deltas come back in frames."""

    channel: str
    """Names the frontend. Generations on one channel share frames."""
    id: int
    task: Raw
    """`encode_task` makes this. The engine decodes it as the `task_type` of its card."""
    card_checksum: int = 0
    """Of the card that the prompt was made by. After a reload, its ids may mean other things."""


class Abort(Struct, tag=True):
    """Not answered: each generation ends as `cancelled` in a frame. Safe to repeat."""

    channel: str
    ids: list[int]


Call = Describe | Ping | Start | Abort


def encode_task(task: Task) -> Raw:
    if isinstance(task, Embed):  # A replica of release 0.1 knows an embedding by these fields.
        return Raw(msgpack.encode(structs.asdict(task) | {"embed": True, "max_tokens": 0}))
    return Raw(msgpack.encode(task))


class Frame(Struct, array_like=True, gc=False):
    """One engine step, for every generation on a channel.

    Triton keeps order only within a request, and frames ride on different ones, so they are
    numbered. A series lasts while one engine has work for the channel.
    """

    series: int
    number: int
    is_last: bool
    deltas: list[tuple[int, Delta]]
    heartbeat: list[int] | None = None
    """Every generation that the engine holds, queued ones included: the sign that it is alive."""

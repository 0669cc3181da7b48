"""What a frontend and an engine say to each other through Triton, as MessagePack."""

from msgspec import Struct

from llmserve.generation.delta import Delta
from llmserve.generation.request import Request

ROLL_CALL_SECONDS = 0.2


class Describe(Struct, tag=True):
    """Answered with the `ModelCard`."""


class Ping(Struct, tag=True):
    """Answered with an empty map."""


class Generate(Struct, tag=True):
    channel: str
    """Names the frontend. Generations on one channel share frames."""
    id: int
    request: Request
    card_checksum: int = 0
    """Of the card that the prompt was made by. After a reload, its ids may mean other things."""


class Abort(Struct, tag=True):
    """Not answered: each generation ends as `cancelled` in a frame. Safe to repeat."""

    channel: str
    ids: list[int]


Call = Describe | Ping | Generate | Abort


class Frame(Struct, array_like=True, gc=False):
    """One engine step, for every generation on a channel.

    Triton keeps order only within a request, and frames ride on different ones, so they are
    numbered. A series lasts while one engine has work for the channel.
    """

    series: int
    number: int
    is_last: bool
    deltas: list[tuple[int, Delta]]
    roll_call: list[int] | None = None
    """Every generation that the engine holds, queued ones included: the sign that it is alive."""

"""Forwards an abort to the other engines under one Triton.

Triton hands a request to any instance of a model, so an abort may reach an engine that does not
hold the generation. The one that does may even be draining after a reload, out of Triton's reach.
"""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from pathlib import Path

import msgspec

from llmserve.protocol.messages import Abort

_IDS_PER_DATAGRAM = 1000
_DATAGRAM_BYTES = 1 << 16


class AbortForwarder:
    def __init__(self, address: Path, on_abort: Callable[[Abort], object]) -> None:
        self._address = address
        self._on_abort = on_abort
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._socket.bind(str(address))
        asyncio.get_running_loop().add_reader(self._socket, self._receive)

    def forward(self, channel: str, ids: list[int]) -> None:
        for start in range(0, len(ids), _IDS_PER_DATAGRAM):
            abort = msgspec.msgpack.encode(Abort(channel, ids[start : start + _IDS_PER_DATAGRAM]))
            for peer in self._address.parent.glob(f"*{self._address.suffix}"):
                if peer != self._address:
                    # The frontend repeats an abort until it has taken effect.
                    with contextlib.suppress(OSError):
                        self._socket.sendto(abort, str(peer))

    def _receive(self) -> None:
        self._on_abort(msgspec.msgpack.decode(self._socket.recv(_DATAGRAM_BYTES), type=Abort))

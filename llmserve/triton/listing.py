"""Lists Triton's repository although files come and go in it.

Triton reads the folder and then looks at each entry, and its whole index fails if one has gone by
then. Locks, drafts and flags last for moments, as do the temporary files of a copy or an editor.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from llmserve.triton.errors import TritonError

_ENTRY_HAS_GONE = "failed to stat file"
_RETRIES, _PAUSE_SECONDS = 10, 0.02

Index = TypeVar("Index")


async def read_index(read: Callable[[], Awaitable[Index]]) -> Index:
    """Calls `read` again when an entry has gone. A broken link fails each time, and is reported."""
    for _ in range(_RETRIES):
        try:
            return await read()
        except TritonError as error:
            if _ENTRY_HAS_GONE not in str(error):
                raise
        await asyncio.sleep(_PAUSE_SECONDS)
    return await read()

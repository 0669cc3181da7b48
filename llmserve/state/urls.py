"""Reads `--state-url`, and opens the store that it names. No error quotes the URL's password."""

import importlib.util
import re
from pathlib import Path

from llmserve.errors import UsageError
from llmserve.state.base import Store, StoreError
from llmserve.state.deadlines import WithDeadlines
from llmserve.state.sqlite import SqliteStore

_SQLITE = re.compile(r"sqlite:(?://(?=/)|(?!//))(.+)")
_VALKEY = re.compile(r"(valkey|redis)s?://[^/?#\s]+(/[0-9]*)?(\?\S*)?")


def checked_url(url: str) -> str:
    """Returns the URL, or raises `ValueError` if no store can be opened from it."""
    if _VALKEY.fullmatch(url):
        if not importlib.util.find_spec("redis"):
            raise ValueError('Valkey and Redis need the valkey extra: pip install ".[valkey]"')
    elif not _SQLITE.fullmatch(url):
        raise ValueError("expected sqlite:FILE, valkey://HOST:PORT or redis://HOST:PORT")
    return url


def open_store(url: str | None, scratch: Path, seconds: float, max_bytes: int) -> Store:
    """Opens the URL's store, or without one a file in `scratch`. Raises `UsageError`."""
    store: Store
    try:
        if not url:
            store = SqliteStore(scratch / "state.db", seconds, max_bytes, is_durable=False)
        elif file := _SQLITE.fullmatch(url):
            store = SqliteStore(Path(file[1]).expanduser(), seconds, max_bytes, is_durable=True)
        else:
            from llmserve.state.valkey import ValkeyStore  # Its library is optional.

            store = ValkeyStore(url, seconds)
    except StoreError as error:
        what = "the store of --state-url" if url else "the store of responses"
        raise UsageError(f"cannot open {what}: {error}") from None
    return WithDeadlines(store)

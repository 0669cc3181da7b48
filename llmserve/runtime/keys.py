"""Reads API keys from the settings and from key files. No error ever quotes a key."""

import json
import re
from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import NamedTuple

from llmserve.errors import UsageError
from llmserve.inference.admission import KeyLimits
from llmserve.runtime.settings import Settings

_LIMITS = [limit.name for limit in fields(KeyLimits)]
_LIMIT = re.compile(rf"({'|'.join(_LIMITS)})=([1-9][0-9]{{0,11}})")
_KEY = re.compile(r"[!-~]+")


class Keys(NamedTuple):
    api: list[str]
    admin: list[str]
    key_limits: list[KeyLimits]
    """The first applies to requests without a key. Those of `api` and `admin` follow in order."""

    def __repr__(self) -> str:
        return "Keys(...)"


def read_keys(settings: Settings) -> Keys:
    default = KeyLimits(**{name: getattr(settings, f"key_{name}") for name in _LIMITS})
    api = dict.fromkeys(settings.api_key, default)
    api |= _read_file(settings.api_key_file, default)
    admin = dict.fromkeys(settings.admin_key, KeyLimits())
    admin |= _read_file(settings.admin_key_file, KeyLimits())
    if not all(map(_KEY.fullmatch, [*api, *admin])):
        raise UsageError("a key must be printable ASCII, without spaces")
    if api.keys() & admin.keys():
        raise UsageError("an admin key must not be an API key as well")
    return Keys(list(api), list(admin), [default, *api.values(), *admin.values()])


def _read_file(file: Path | None, default: KeyLimits) -> Iterator[tuple[str, KeyLimits]]:
    """Yields the key and the limits of each line, such as `KEY concurrency=8  # Search team`."""
    if not file:
        return
    try:
        content = file.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from error
    text = content.decode(json.detect_encoding(content), errors="replace")
    seen = set()
    for number, line in enumerate(text.splitlines(), 1):
        if not (words := re.sub(r"(^|\s)#.*", "", line).split()):
            continue
        key, *limits = words
        where = f"{file}, line {number}"
        if not _KEY.fullmatch(key) or re.search(r"""[,;'"]""", key):
            raise UsageError(f"{where}: expected one key, in ASCII and without quotes or commas")
        if key in seen:
            raise UsageError(f"{where}: this key is on an earlier line too")
        found = [_LIMIT.fullmatch(limit) for limit in limits]
        if not all(found):
            raise UsageError(f"{where}: after the key, expected {'=N, '.join(_LIMITS)}=N")
        seen.add(key)
        yield key, replace(default, **{limit[1]: int(limit[2]) for limit in found if limit})
    if not seen:
        raise UsageError(f"{file} holds no key")

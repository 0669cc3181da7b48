"""API keys from flags, variables and files. No error ever quotes one."""

import json
import re
from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import NamedTuple

from llmserve.errors import UsageError
from llmserve.inference.admission import KeyLimits
from llmserve.runtime.settings import Settings

_LIMITS = [each.name for each in fields(KeyLimits)]
_KEY = re.compile(r"[!-~]+")


class Keys(NamedTuple):
    api: list[str]
    admin: list[str]
    key_limits: list[KeyLimits]
    """For a request without a key, then for each key, then for each admin key."""

    def __repr__(self) -> str:
        return "Keys(...)"


def read_keys(settings: Settings) -> Keys:
    usual = KeyLimits(**{name: getattr(settings, f"key_{name}") for name in _LIMITS})
    api = dict.fromkeys(settings.api_key, usual) | dict(_in_file(settings.api_key_file, usual))
    admin = dict.fromkeys(settings.admin_key, KeyLimits())
    admin |= _in_file(settings.admin_key_file, KeyLimits())
    if not all(map(_KEY.fullmatch, [*api, *admin])):
        raise UsageError("a key must be printable ASCII, without spaces")
    if api.keys() & admin.keys():
        raise UsageError("an admin key must not be an API key as well")
    return Keys(list(api), list(admin), [usual, *api.values(), *admin.values()])


def _in_file(file: Path | None, usual: KeyLimits) -> Iterator[tuple[str, KeyLimits]]:
    """A key to a line, then any limits of its own, as in `KEY concurrency=8  # Search team`."""
    if not file:
        return
    try:
        content = file.read_bytes()
        lines = content.decode(json.detect_encoding(content), errors="replace").splitlines()
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from error
    seen = set()
    for number, line in enumerate(lines, 1):
        if not (words := re.sub(r"(^|\s)#.*", "", line).split()):
            continue
        key, *limits = words
        where = f"{file}, line {number}"
        if not _KEY.fullmatch(key) or re.search(r"""[,;'"]""", key):
            raise UsageError(f"{where}: expected one key, in ASCII and without quotes or commas")
        if key in seen:
            raise UsageError(f"{where}: this key is on an earlier line too")
        found = [re.fullmatch(rf"({'|'.join(_LIMITS)})=([1-9][0-9]{{0,11}})", x) for x in limits]
        if not all(found):
            raise UsageError(f"{where}: after the key, expected {'=N, '.join(_LIMITS)}=N")
        seen.add(key)
        yield key, replace(usual, **{limit[1]: int(limit[2]) for limit in found if limit})
    if not seen:
        raise UsageError(f"{file} holds no key")

"""Reads API keys from the settings and from key files. No error ever quotes a key."""

import json
import re
from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import NamedTuple

from llmserve.errors import UsageError
from llmserve.inference.admission import KeyLimits
from llmserve.logs import log
from llmserve.runtime.placeholders import stands_for_a_secret
from llmserve.runtime.settings import Settings

_LIMITS = [limit.name for limit in fields(KeyLimits)]
_LIMIT = re.compile(rf"({'|'.join(_LIMITS)})=([1-9][0-9]{{0,11}})")
_KEY = re.compile(r"[!-~]+")
_ANY_LIMIT = "|".join(_LIMITS).replace("_", "[_-]")
# Keys may be short and may hold punctuation, so only these shapes are known to be something else.
_NOT_KEYS = {
    rf"(?i).*({_ANY_LIMIT})[=:].*|{_ANY_LIMIT}|[a-z_-]{{3,}}=[0-9]+[km]?|[rt]pm[=:].*": (
        "a limit: put it after its key, on the same line and with a space between them"
    ),
    r"(?i)[a-z_-]*(key|token|secret|password)s?=(?!=).*|(api|admin)[_-]?keys?:.+": (
        "an assignment: leave only the key on the line"
    ),
    r"(?i)((llmserve|openai)_)?((api[_-]?)?(key|token)s?|admin_keys?|admin-keys)": (
        "a column's name: remove it, or start the line with #"
    ),
    r"[\w./&-]+:|\[+[\w.:/-]+\]+|\([\w-]+\)|</\w+>|[=*_-]{2,}[A-Za-z]+[=*_-]{2,}": (
        "a heading: remove it, or start the line with #"
    ),
    r"[\W_]+|[0-9]{1,2}[.)]|--[a-z-]+|```\w+|//[A-Z]?[a-z]+|/\*.*\*/": (
        "a separator, a bullet or a comment: remove it, or start a comment with #"
    ),
    r"(?i)null|none|nil|nan|undefined|n/a|todo|tbd|replace[_-]?me|<\w+[0-9]>|[\w-]*\.\.\.": (
        "a missing value: write the key itself"
    ),
}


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
        _check_key(key, where)
        if key in seen:
            raise UsageError(f"{where}: this key is on an earlier line too")
        found = [_LIMIT.fullmatch(limit) for limit in limits]
        if not all(found):
            raise UsageError(f"{where}: after the key, expected {'=N, '.join(_LIMITS)}=N")
        own = {limit[1]: int(limit[2]) for limit in found if limit}
        if len(own) < len(limits):
            raise UsageError(f"{where}: a limit is set twice")
        seen.add(key)
        yield key, replace(default, **own)
    if not seen:
        raise UsageError(f"{file} holds no key")


def _check_key(key: str, where: str) -> None:
    """Raises `UsageError` for a line that anybody could guess, or that was not meant as a key."""
    if not _KEY.fullmatch(key) or re.search(r"""[,;'"]""", key):
        raise UsageError(f"{where}: expected one key, in ASCII and without quotes or commas")
    for shape, problem in _NOT_KEYS.items():
        if re.fullmatch(shape, key):
            raise UsageError(f"{where}: expected a key, but this is {problem}")
    if stands_for_a_secret(key):
        raise UsageError(f"{where}: expected a key, but this is a placeholder: fill it in")
    if re.fullmatch(r"(?!sk-)([A-Z]?[a-z]{1,15}|[A-Z]{1,15})([_-][A-Za-z]{2,11}){0,3}", key):
        log.warning("%s is a plain word, and works as a key: start a heading with #", where)

"""Reads API keys from the settings and from key files. No error ever quotes a key."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from llmserve.errors import UsageError
from llmserve.inference.keys import ApiKey, KeyLimits, digest_of
from llmserve.logs import log
from llmserve.runtime.placeholders import stands_for_a_secret
from llmserve.runtime.settings import Settings

_LIMITS = [limit.name for limit in fields(KeyLimits)]
# Each word after a key is one of these options, whose value has this pattern and this type.
_OPTIONS: dict[str, tuple[str, Callable[[str], Any]]] = {
    **dict.fromkeys(_LIMITS, (r"[1-9][0-9]{0,11}", int)),
    "name": (r"[A-Za-z0-9][A-Za-z0-9_.@/-]{0,63}", str),
    "models": (r"[^,@'\"]+(,[^,@'\"]+)*", lambda names: frozenset(names.split(","))),
    "priority": (r"-?[0-9]{1,9}", int),
}
_EXPECTED = f"{'=N, '.join(_LIMITS)}=N, name=NAME, models=NAME,NAME or priority=N"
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


def read_keys(settings: Settings, contents: Mapping[Path, bytes] = {}) -> list[ApiKey]:
    """Returns the stand-in for requests without a key, the API keys, and then the admin keys.

    A file that is in `contents` is not read again.
    """
    default = ApiKey(limits=KeyLimits(**{n: getattr(settings, f"key_{n}") for n in _LIMITS}))
    api = dict.fromkeys(settings.api_key, default)
    api |= _read_file(settings.api_key_file, contents, default)
    admin = dict.fromkeys(settings.admin_key, ApiKey(is_admin=True))
    admin |= _read_file(settings.admin_key_file, contents, ApiKey(is_admin=True))
    given = api | admin
    if not all(map(_KEY.fullmatch, given)):
        raise UsageError("a key must be printable ASCII, without spaces")
    if api.keys() & admin.keys():
        raise UsageError("an admin key must not be an API key as well")
    if any(key.name in given for key in given.values()):
        raise UsageError("a key's name must not be a key, because logs and metrics show it")
    keys = [
        default,
        *(replace(key, digest=digest_of(text.encode())) for text, key in given.items()),
    ]
    if any(key.priority is not None for key in keys):
        keys = [replace(key, priority=key.priority or 0) for key in keys]
    return [replace(key, cache_salt=_salt(key, settings.prefix_cache_scope)) for key in keys]


def _salt(key: ApiKey, scope: str) -> str | None:
    if scope == "server":
        return None
    return f"name={key.name}" if scope == "name" and key.name else f"key={key.digest}"


def _read_file(
    file: Path | None, contents: Mapping[Path, bytes], default: ApiKey
) -> Iterator[tuple[str, ApiKey]]:
    """Yields the key and the options of each line, such as `KEY name=search concurrency=8`."""
    if not file:
        return
    try:
        content = contents[file] if file in contents else file.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from error
    text = content.decode(json.detect_encoding(content), errors="replace")
    seen = set()
    for number, line in enumerate(text.splitlines(), 1):
        if not (words := re.sub(r"(^|\s)#.*", "", line).split()):
            continue
        key, *options = words
        where = f"{file}, line {number}"
        _check_key(key, where)
        if key.startswith(("name=", "models=", "priority=")):
            _check_option_as_key(where, may_be_released=not (file in contents or line[0].isspace()))
        if key in seen:
            raise UsageError(f"{where}: this key is on an earlier line too")
        seen.add(key)
        yield key, _with_options(default, options, where)
    if not seen:
        raise UsageError(f"{file} holds no key")


def _with_options(key: ApiKey, words: list[str], where: str) -> ApiKey:
    options = {}
    for name, _, value in (word.partition("=") for word in words):
        if name not in _OPTIONS or not re.fullmatch(_OPTIONS[name][0], value):
            raise UsageError(f"{where}: after the key, expected {_EXPECTED}")
        if name in options:
            raise UsageError(f"{where}: {'a limit' if name in _LIMITS else name} is set twice")
        options[name] = _OPTIONS[name][1](value)
    if key.is_admin and "models" in options:
        raise UsageError(f"{where}: an admin key manages every model, so it takes no models=")
    limits = {name: options.pop(name) for name in _LIMITS if name in options}
    return replace(key, limits=replace(key.limits, **limits), **options)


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


def _check_option_as_key(where: str, *, may_be_released: bool) -> None:
    """Release 0.1 had no such options and took the line for a key, so its files must still open."""
    if not may_be_released:
        raise UsageError(f"{where}: expected a key, but this is an option: put it after its key")
    log.warning("%s starts with an option, which works as a key: put it after its key", where)

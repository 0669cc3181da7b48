"""Reads and writes the HTTP headers that all protocols share."""

import math
import re
from collections.abc import Iterable

from starlette.types import Scope

from llmserve.inference.key_usage import Quota

_PRIORITY = re.compile(rb"[0-9]{1,100}|-[0-9]{1,9}")
_LAST_PRIORITY = 2**31 - 1


def header(scope: Scope, name: bytes) -> bytes:
    return next((value for key, value in scope["headers"] if key == name), b"")


def priority_of(scope: Scope, of_key: int) -> int:
    """Returns the key's priority, or the later one that `x-priority` asks for."""
    hint = header(scope, b"x-priority")
    return max(of_key, min(int(hint), _LAST_PRIORITY)) if _PRIORITY.fullmatch(hint) else of_key


def rate_limit_headers(quotas: Iterable[Quota]) -> dict[str, str]:
    headers = {}
    for quota in quotas:
        headers[f"x-ratelimit-limit-{quota.unit}"] = str(quota.limit)
        headers[f"x-ratelimit-remaining-{quota.unit}"] = str(quota.remaining)
        headers[f"x-ratelimit-reset-{quota.unit}"] = _duration(quota.seconds_to_refill)
    return headers


def _duration(seconds: float) -> str:
    """Formats a duration as OpenAI does: 20ms, 1s, 6m0s."""
    if 0 < seconds <= 0.999:
        return f"{math.ceil(seconds * 1000)}ms"
    minutes, rest = divmod(math.ceil(seconds), 60)
    return f"{minutes}m{rest}s" if minutes else f"{rest}s"

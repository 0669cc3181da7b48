"""Reads and writes the HTTP headers that all protocols share."""

import math
from collections.abc import Iterable

from starlette.types import Scope

from llmserve.inference.admission import Quota


def header(scope: Scope, name: bytes) -> bytes:
    return next((value for key, value in scope["headers"] if key == name), b"")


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

"""A key's balances, as OpenAI reports them."""

import math
from collections.abc import Iterable

from llmserve.serving.admission import Balance


def rate_limit_headers(balances: Iterable[Balance]) -> dict[str, str]:
    headers = {}
    for balance in balances:
        headers[f"x-ratelimit-limit-{balance.unit}"] = str(balance.limit)
        headers[f"x-ratelimit-remaining-{balance.unit}"] = str(balance.remaining)
        headers[f"x-ratelimit-reset-{balance.unit}"] = _duration(balance.seconds_to_refill)
    return headers


def _duration(seconds: float) -> str:
    """In Go's notation: 20ms, 1s, 6m0s."""
    if 0 < seconds <= 0.999:
        return f"{math.ceil(seconds * 1000)}ms"
    minutes, rest = divmod(math.ceil(seconds), 60)
    return f"{minutes}m{rest}s" if minutes else f"{rest}s"

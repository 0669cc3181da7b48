"""Encodes an error as Anthropic does."""

import re
from typing import Any

from llmserve.protocol.errors import ContextExceeded, ServingError

_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
# An engine reports an exceeded context as text alone, so the sizes are read from that.
_SIZES = re.compile(r"context length is (\d+) tokens.* came to (\d+) tokens")


def error_body(error: ServingError) -> dict[str, Any]:
    message = _too_long(error.message) if isinstance(error, ContextExceeded) else error.message
    body: dict[str, Any] = {"type": _TYPES.get(error.status, "api_error"), "message": message}
    if error.param == "thread":  # On this code, the SDK's tool runner carries on without a thread.
        body["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": body}


def _too_long(message: str) -> str:
    """Returns Anthropic's words, which make Claude Code compact its conversation."""
    if not (sizes := _SIZES.search(message)):
        return f"prompt is too long: {message}"
    context, prompt = map(int, sizes.groups())
    return f"prompt is too long: {prompt} tokens > {context - 1} maximum"  # A reply needs one.

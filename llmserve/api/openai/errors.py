"""Encodes an error as OpenAI does."""

from typing import Any

from llmserve.protocol.errors import ServingError


def error_body(error: ServingError) -> dict[str, Any]:
    return {"error": {name: getattr(error, name) for name in ("message", "type", "param", "code")}}

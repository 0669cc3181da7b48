"""Encodes an error as KServe does, on every path that starts with `PREFIX`."""

from llmserve.protocol.errors import ServingError

PREFIX = "/v2"


def error_body(error: ServingError) -> dict[str, str]:
    return {"error": error.message}

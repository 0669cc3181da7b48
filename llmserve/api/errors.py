"""Turns an error into an HTTP response. The request's protocol supplies the body."""

import math
from collections.abc import Callable
from typing import Any

from starlette.responses import JSONResponse

from llmserve.protocol.errors import RateLimited, ServingError, Unauthorized

ErrorBody = Callable[[ServingError], dict[str, Any]]


def error_response(error: ServingError, body: ErrorBody, status: int | None = None) -> JSONResponse:
    headers = {}
    if isinstance(error, Unauthorized):
        headers["www-authenticate"] = "Bearer"
    elif isinstance(error, RateLimited):
        headers["retry-after"] = str(max(1, math.ceil(error.retry_after)))
    return JSONResponse(body(error), status or error.status, headers)

"""Errors in OpenAI's shape."""

import math
from typing import Any

from starlette.responses import JSONResponse

from llmserve.generation.errors import RateLimited, ServingError, Unauthorized


def error_body(error: ServingError) -> dict[str, Any]:
    fields = {
        "message": error.message,
        "type": error.type,
        "param": error.param,
        "code": error.code,
    }
    return {"error": fields}


def error_response(error: ServingError, status: int | None = None) -> JSONResponse:
    headers = {}
    if isinstance(error, Unauthorized):
        headers["www-authenticate"] = "Bearer"
    elif isinstance(error, RateLimited):
        headers["retry-after"] = str(max(1, math.ceil(error.retry_after)))
    return JSONResponse(error_body(error), status or error.status, headers)

"""Errors in OpenAI's shape, or on its routes in KServe's."""

import math
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import Scope

from llmserve.protocol.errors import RateLimited, ServingError, Unauthorized


def error_body(error: ServingError) -> dict[str, Any]:
    fields = {
        "message": error.message,
        "type": error.type,
        "param": error.param,
        "code": error.code,
    }
    return {"error": fields}


def error_response(scope: Scope, error: ServingError, status: int | None = None) -> JSONResponse:
    headers = {}
    if isinstance(error, Unauthorized):
        headers["www-authenticate"] = "Bearer"
    elif isinstance(error, RateLimited):
        headers["retry-after"] = str(max(1, math.ceil(error.retry_after)))
    body = {"error": error.message} if scope["path"].startswith("/v2") else error_body(error)
    return JSONResponse(body, status or error.status, headers)

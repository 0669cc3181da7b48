"""Errors in OpenAI's shape."""

from typing import Any

from starlette.responses import JSONResponse

from llmserve.generation.errors import ServingError, Unauthorized


def error_body(error: ServingError) -> dict[str, Any]:
    fields = {
        "message": error.message,
        "type": error.type,
        "param": error.param,
        "code": error.code,
    }
    return {"error": fields}


def error_response(error: ServingError, status: int | None = None) -> JSONResponse:
    headers = {"www-authenticate": "Bearer"} if isinstance(error, Unauthorized) else None
    return JSONResponse(error_body(error), status or error.status, headers)

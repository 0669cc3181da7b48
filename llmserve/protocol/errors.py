"""Defines the errors that a client can receive. Their messages are safe to send.

ServingError
├── InvalidRequest                400
│   ├── Unsupported               400
│   ├── ContextExceeded           400
│   ├── PreviousResponseNotFound  400
│   ├── Unauthorized              401
│   ├── Forbidden                 403
│   ├── ModelNotFound             404
│   ├── PartitionNotFound         404
│   ├── NotStored                 404
│   ├── Conflict                  409
│   └── BodyTooLarge              413
├── OutputRejected                422
├── RateLimited                   429
├── GenerationFailed              500
├── StoreUnavailable              503
└── Unavailable                   503
    └── EngineLost                503
"""

from typing import Any, ClassVar

# A failure's kind cannot tell these from a lost connection, because other releases must read it.
ENGINE_STOPPED = "The model's engine has stopped."
ENGINE_SILENT = "The model's engine has stopped answering."


class ServingError(Exception):
    status: ClassVar[int] = 500
    type: ClassVar[str] = "server_error"
    code: ClassVar[str | None] = None

    def __init__(self, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets an error cross between processes, whichever arguments its class takes."""
        return _restore, (type(self), self.message), vars(self)


def _restore(kind: type[ServingError], message: str) -> ServingError:
    return kind.__new__(kind, message)


class InvalidRequest(ServingError):
    status = 400
    type = "invalid_request_error"


class Unsupported(InvalidRequest):
    """A field is well formed, but this server or model cannot honour it."""

    code = "unsupported_parameter"

    def __init__(self, param: str, reason: str) -> None:
        super().__init__(f"'{param}' is not supported: {reason}.", param=param)


class ContextExceeded(InvalidRequest):
    code = "context_length_exceeded"


def too_long(context_length: int, detail: str) -> str:
    """Returns OpenAI's message for an exceeded context, which clients search for."""
    return f"This model's maximum context length is {context_length} tokens. However, {detail}."


class Unauthorized(InvalidRequest):
    status = 401
    code = "invalid_api_key"


class Forbidden(InvalidRequest):
    status = 403
    code = "admin_key_required"


class Conflict(InvalidRequest):
    """A control request cannot be carried out in the model's present state."""

    status = 409
    code = "conflict"


class ModelNotFound(InvalidRequest):
    status = 404
    code = "model_not_found"


class PartitionNotFound(InvalidRequest):
    status = 404
    code = "partition_not_found"


class NotStored(InvalidRequest):
    status = 404
    code = "not_found"


class PreviousResponseNotFound(InvalidRequest):
    code = "previous_response_not_found"


class BodyTooLarge(InvalidRequest):
    status = 413
    code = "request_too_large"


class OutputRejected(ServingError):
    """The model finished, but what it wrote breaks the request's constraint."""

    # SDKs would retry a 5xx blindly, and the server has already resampled where it can.
    status = 422
    type = "invalid_output_error"
    code = "constraint_not_satisfied"


class RateLimited(ServingError):
    status = 429
    type = "rate_limit_error"
    code = "rate_limit_exceeded"

    def __init__(self, message: str, retry_after: float = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class GenerationFailed(ServingError):
    code = "generation_failed"


class StoreUnavailable(ServingError):
    """It is not an `Unavailable`, because trying another replica would not help."""

    status = 503
    code = "store_unavailable"


class Unavailable(ServingError):
    status = 503
    code = "model_unavailable"


class EngineLost(Unavailable):
    """The engine died or hung under a request that may be the cause, so it is not retried."""

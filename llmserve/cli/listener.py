"""The HTTP server and its socket."""

import contextlib
import errno
import ipaddress
import socket
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

from llmserve.api.connection import Connection
from llmserve.cli.errors import UsageError

_BACKLOG = 2048
# Longer than OpenAI's SDKs keep an idle connection, so they never reuse one as it is being closed.
_KEEP_ALIVE_SECONDS = 75


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    """Called before anything slow, so that a taken port is reported at once."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            advice = f"stop what is using it, or choose another with {flag}"
            raise UsageError(f"port {port} is taken: {advice}") from error
        raise UsageError(f"cannot listen on {host}:{port} ({error}): check --host") from error


def address_of(listener: socket.socket) -> str:
    return str(listener.getsockname()[0])


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = "::1" if ":" in host else "127.0.0.1"
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, *, shutdown_seconds: int, log_level: str) -> None:
        config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            proxy_headers=False,
            lifespan="off",
            log_level=log_level,
            access_log=log_level in ("trace", "debug", "info"),
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=shutdown_seconds,
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the caller's: it has Triton to stop as well, and in the right order."""
        yield

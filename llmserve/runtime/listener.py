"""Opens the listening socket, and runs uvicorn on it."""

import asyncio
import contextlib
import errno
import ipaddress
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from llmserve.api.connection import Connection
from llmserve.errors import UsageError

_BACKLOG = 2048
# Longer than OpenAI's SDKs keep an idle connection, so they never reuse one as it is being closed.
_KEEP_ALIVE_SECONDS = 75
_CLOSE_TIMEOUT_SECONDS = 2


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    """Opens a listening socket. Call it before anything slow, to report a taken port at once."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            advice = f"stop what is using it, or choose another with {flag}"
            raise UsageError(f"port {port} is taken: {advice}") from error
        raise UsageError(f"cannot listen on {host}:{port} ({error}): check --host") from error


def listen_shared(address: tuple[Any, ...]) -> socket.socket:
    """Opens one worker's own socket on a shared port, so that the kernel spreads connections."""
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    return socket.create_server(address, family=family, backlog=_BACKLOG, reuse_port=True)


def address_of(listener: socket.socket) -> str:
    return str(listener.getsockname()[0])


def url_of(listener: socket.socket, scheme: str = "http") -> str:
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = "::1" if ":" in host else "127.0.0.1"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


@dataclass
class HttpServer:
    log_level: str = "warning"
    certificate: Path | None = None
    key: Path | None = None
    timeout: float = Connection.timeout
    _context: ssl.SSLContext | None = field(default=None, init=False)

    def check_certificate(self) -> None:
        """Loads the certificate that new connections get from now on, or raises `UsageError`."""
        try:
            if self.certificate:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(self.certificate, self.key, password="")
                self._context = context
        except OSError as error:
            expected = "a certificate and its unencrypted key, in PEM"
            raise UsageError(f"--tls-cert and --tls-key must be {expected}: {error}") from error

    @contextlib.asynccontextmanager
    async def serving(self, app: ASGIApp, listener: socket.socket) -> AsyncIterator[None]:
        # The kernel's buffers can hide for minutes that a client has stopped reading, or has gone.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(self.timeout * 1000))
        config = uvicorn.Config(
            app,
            http=type("Connection", (Connection,), {"timeout": self.timeout}),
            ws="none",
            proxy_headers=False,
            lifespan="off",
            log_level=self.log_level,
            access_log=self.log_level in ("trace", "debug", "info"),
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_CLOSE_TIMEOUT_SECONDS,
            ssl_certfile=self.certificate,
            ssl_keyfile=self.key,
        )
        config.load()
        if config.ssl:  # OpenSSL calls this in every handshake, even one without a server's name.
            config.ssl.sni_callback = self._use_newest_certificate
        server = _Server(config)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield
        finally:
            server.should_exit = True
            await serving

    def _use_newest_certificate(self, connection: Any, *_: object) -> None:
        if self._context:
            connection.context = self._context


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to the caller, which has to stop Triton too, and in the right order."""
        yield

"""Protects a Triton's gRPC port with TLS and a key, and lets the process that started it in."""

import contextlib
import hashlib
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llmserve.errors import UsageError

_PROTOCOLS = (
    "health,metadata,inference,shared-memory,model-config,model-repository,statistics,trace,logging"
)
_HEADER = "llmserve-key"


def key_header(key: str | None) -> dict[str, str]:
    """Returns the restricted-protocol header that stands for a key.

    Triton takes the value only on its command line, where `ps` shows it. A digest still opens
    that Triton, but it does not give away a key that is also used elsewhere.
    """
    return {_HEADER: hashlib.sha256(key.strip().encode()).hexdigest()} if key else {}


@dataclass(frozen=True)
class ServerTls:
    certificate: Path
    key: Path
    client_authority: Path | None
    name: str
    """The certificate is valid for this name, by which its own supervisor calls Triton."""

    @classmethod
    def stage(
        cls, folder: Path, certificate: Path, key: Path, client_authority: Path | None
    ) -> "ServerTls":
        """Checks the files, and copies them into a private folder.

        A Triton that restarts after a renewal then still has the certificate that its supervisor
        trusts.
        """

        def copy(file: Path, name: str) -> Path:
            (folder / name).touch(0o600)
            (folder / name).write_bytes(file.read_bytes())
            return folder / name

        try:
            certificate, key = copy(certificate, "certificate.pem"), copy(key, "key.pem")
            name = _name_in(_handshake(certificate, key, None))
        except OSError as error:
            raise UsageError(
                "--grpc-tls-cert and --grpc-tls-key must be a current server certificate and its"
                f" unencrypted key, in PEM: {error}"
            ) from error
        try:
            if client_authority:
                client_authority = copy(client_authority, "clients.pem")
                _handshake(certificate, key, client_authority)
        except OSError as error:
            raise UsageError(
                "--grpc-client-ca must accept --grpc-tls-cert as a client's certificate, because"
                f" the replica calls its own Triton with it: {error}"
            ) from error
        return cls(certificate, key, client_authority, name)


@dataclass(frozen=True)
class Security:
    tls: ServerTls | None = None
    key: str | None = field(default=None, repr=False)

    @property
    def flags(self) -> list[str]:
        headers = key_header(self.key).items()
        flags = [f"--grpc-restricted-protocol={_PROTOCOLS}:{k}={value}" for k, value in headers]
        if tls := self.tls:
            flags += ["--grpc-use-ssl=true", f"--grpc-server-cert={tls.certificate}"]
            flags += [f"--grpc-server-key={tls.key}"]
            if tls.client_authority:
                flags += ["--grpc-use-ssl-mutual=true", f"--grpc-root-cert={tls.client_authority}"]
        return flags


def _handshake(certificate: Path, key: Path, client_authority: Path | None) -> dict[str, Any]:
    """Connects in memory as the supervisor will, and returns the certificate's fields."""
    serving, calling = map(ssl.SSLContext, (ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT))
    for context in (serving, calling):
        context.load_cert_chain(certificate, key, password="")
    calling.check_hostname = False
    calling.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    calling.load_verify_locations(certificate)
    if client_authority:
        serving.verify_mode = ssl.CERT_REQUIRED
        serving.load_verify_locations(client_authority)
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client, server = calling.wrap_bio(down, up), serving.wrap_bio(up, down, server_side=True)
    for side in (client, server) * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            side.do_handshake()
    return dict(client.getpeercert() or {})


def _name_in(certificate: dict[str, Any]) -> str:
    fields = [*certificate.get("subjectAltName", ())]
    fields += [pair for part in certificate.get("subject", ()) for pair in part]
    for kind, name in fields:
        if kind in ("DNS", "IP Address", "commonName"):
            return f"[{name}]" if ":" in name else str(name).replace("*", "replica")
    raise UsageError("--grpc-tls-cert names no host: give it a subjectAltName")

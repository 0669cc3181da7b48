"""Connects to a running server, calls its admin routes, and formats their replies."""

import contextlib
import ssl
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from llmserve.errors import UsageError

_PROGRESS_SECONDS = 1

_Model = dict[str, Any]


def connect(url: str, key: str | None, authority: Path | None) -> httpx.Client:
    """Returns a client for the server's root, though `url` may be the one that ends in /v1."""
    if key and not (key.isascii() and key.isprintable()):  # httpx's error would quote the key.
        raise UsageError("a key must be printable ASCII")
    try:
        return httpx.Client(
            base_url=(url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1"),
            headers={"authorization": f"Bearer {key.strip()}"} if key else {},
            verify=ssl.create_default_context(cafile=authority),
            timeout=httpx.Timeout(None, connect=10),
        )
    except (OSError, httpx.InvalidURL) as error:
        raise UsageError(f"--url or --ca: {error}") from error


class AdminClient:
    def __init__(self, url: str, key: str | None, authority: Path | None) -> None:
        self._http = connect(url, key, authority)
        self._url = str(self._http.base_url).rstrip("/")

    def models(self) -> list[_Model]:
        return list(self._call("GET", "/admin/models")["data"])

    def control(
        self, action: str, name: str, body: dict[str, Any], on_progress: Callable[[str], None]
    ) -> None:
        """Sends a control request, and reports on promotions until the server has answered."""
        done = threading.Event()

        def watch() -> None:
            seen: set[str] = set()
            while not done.wait(_PROGRESS_SECONDS):
                with contextlib.suppress(UsageError):
                    for line in {_progress(m) for m in self.models() if m["candidate"]} - seen:
                        seen.add(line)
                        on_progress(line)

        threading.Thread(target=watch, daemon=True).start()
        try:
            reply = self._call("POST", f"/admin/models/{quote(name, safe='')}/{action}", body)
        finally:
            done.set()
        for replica in reply.get("unreachable", ()):
            on_progress(f"warning: {replica} was not reached, and will follow once it is back")

    def control_adapter(self, action: str, body: dict[str, Any]) -> None:
        self._call("POST", f"/v1/{action}_lora_adapter", body, is_json=False)

    def _call(
        self, method: str, path: str, body: dict[str, Any] | None = None, *, is_json: bool = True
    ) -> Any:
        try:
            response = self._http.request(method, path, json=body)
            if response.is_error:
                raise UsageError(response.json()["error"]["message"])
            return response.json() if is_json else response.text
        except httpx.HTTPError as error:
            raise UsageError(f"cannot reach {self._url} ({error}): check --url") from error
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{self._url} did not answer as llmserve does") from error


def table(models: list[_Model]) -> str:
    rows = [("MODEL", "VERSION", "TRAFFIC", "STATE")]
    for model in models:
        shares = {model["live"]: 1 - model["share"], model["candidate"]: model["share"]}
        for entry in model["versions"] or [{"version": "-", "replicas": {}}]:
            version, states = entry["version"], list(entry["replicas"].values())
            traffic = f"{shares[version]:.0%}" if version in shares and states else "-"
            counts = (f"{state} on {states.count(state)}" for state in sorted(set(states)))
            state = ", ".join(counts) if len(states) > 1 else "".join(states) or "not loaded"
            rows.append((model["id"], str(version), traffic, state))
            for name, replicas in entry.get("adapters", {}).items():
                where = f" on {len(replicas)}" if len(states) > 1 else ""
                rows.append((f"  {name}", str(version), "-", f"adapter, ready{where}"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _progress(model: _Model) -> str:
    state = f"has {model['share']:.0%} of the traffic" if model["share"] else "has no traffic"
    return f"{model['id']}: version {model['candidate']} {state}"

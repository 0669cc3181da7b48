"""Serves the page at `/` and the API reference. They hold no data, and fetch it with a key."""

import base64
import hashlib
import re
from functools import cache
from importlib.resources import files

from starlette.responses import HTMLResponse


def page(status: int = 200) -> HTMLResponse:
    html, policy = _assemble("page.html")
    challenge = {"www-authenticate": "Bearer"} if status == 401 else {}
    return HTMLResponse(html, status, {"content-security-policy": policy, **challenge})


def reference() -> HTMLResponse:
    html, policy = _assemble("reference.html")
    return HTMLResponse(html, headers={"content-security-policy": policy})


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


@cache
def _assemble(name: str) -> tuple[str, str]:
    """Returns a page with the common rules and script in it, and a policy that allows no others."""
    html = _read(name)
    html = html.replace("<style>", f"<style>{_read('common.css')}", 1)
    html = html.replace("<script>", f"<script>{_read('common.js')}", 1)
    return html, (
        f"default-src 'none'; script-src {_digests(html, 'script')};"
        f" style-src {_digests(html, 'style')}; connect-src 'self'; img-src data:;"
        " form-action 'none'; frame-ancestors 'none'"
    )


def _digests(html: str, tag: str) -> str:
    contents = re.findall(f"<{tag}>(.*?)</{tag}>", html, re.DOTALL)
    digests = (hashlib.sha256(content.encode()).digest() for content in contents)
    return " ".join(f"'sha256-{base64.b64encode(digest).decode()}'" for digest in digests)

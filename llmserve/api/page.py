"""Serves the status page at `/`. The page holds no data, and fetches it with the user's key."""

import base64
import hashlib
import re
from importlib.resources import files

from starlette.responses import HTMLResponse

_HTML = files(__package__).joinpath("page.html").read_text("utf-8")


def _digest_of(tag: str) -> str:
    (content,) = re.findall(f"<{tag}>(.*?)</{tag}>", _HTML, re.DOTALL)
    return f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"


_POLICY = (
    f"default-src 'none'; script-src {_digest_of('script')}; style-src {_digest_of('style')};"
    " connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'"
)


def page(status: int = 200) -> HTMLResponse:
    challenge = {"www-authenticate": "Bearer"} if status == 401 else {}
    return HTMLResponse(_HTML, status, {"content-security-policy": _POLICY, **challenge})

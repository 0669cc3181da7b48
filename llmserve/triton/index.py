"""Reads the reasons for failed loads out of Triton's repository index."""

import re
from collections.abc import Collection

from llmserve.triton.base import ModelState

# Triton wraps this around a backend's own words.
_WRAPPING = re.compile(
    r"^.*?TritonModelException: | At: /.*$|^load failed for .*? is at \w+ state: "
)


def load_failures(index: Collection[ModelState]) -> dict[str, str]:
    """Returns the reason for each model that has no version loaded, unless it was unloaded."""
    fine = {row.name for row in index if row.state == "READY" or row.reason == "unloaded"}
    return {
        row.name: unwrap_reason(row.reason)
        for row in index
        if row.state == "UNAVAILABLE" and row.reason and row.name not in fine
    }


def unwrap_reason(reason: str) -> str:
    return _WRAPPING.sub("", " ".join(reason.split()))

"""What start-up ends with: the URL, and a request to paste."""

import json
import shlex
from typing import Any

from llmserve.serving.catalog import Catalog
from llmserve.serving.model import ServedModel


def welcome(url: str, catalog: Catalog, *, keyed: bool) -> str:
    # The key itself is never printed: this output may be a log.
    advice = " With your key in LLMSERVE_API_KEY:" if keyed else ""
    key = ' -H "Authorization: Bearer $LLMSERVE_API_KEY"' if keyed else ""
    route, request = (
        _example(*next(iter(catalog.listed.items()))) if catalog.listed else ("models", "")
    )
    return (
        f"\nServing {', '.join(catalog.listed) or 'no model yet'} at {url}/v1\n\n"
        f"Try it.{advice}\n\n  curl {url}/v1/{route}{key}{request}\n"
    )


def _example(name: str, model: ServedModel) -> tuple[str, str]:
    body: dict[str, Any]
    if model.card.embedding_size:
        route, body = "embeddings", {"input": "Hello"}
    elif model.template:
        messages = [{"role": "user", "content": "Hello"}]
        route, body = "chat/completions", {"messages": messages, "max_tokens": 64}
    else:
        route, body = "completions", {"prompt": "Once upon a time"}
    data = shlex.quote(json.dumps({"model": name, **body}))
    return route, f" -H 'Content-Type: application/json' -d {data}"

"""What start-up ends with: the URL, and a request to paste."""

import json
import shlex
from typing import Any

from llmserve.serving.catalog import Catalog


def welcome(url: str, catalog: Catalog, *, keyed: bool) -> str:
    name, model = next(iter(catalog.listed.items()))
    body: dict[str, Any]
    if model.card.embedding_size:
        route, body = "embeddings", {"input": "Hello"}
    elif model.template:
        messages = [{"role": "user", "content": "Hello"}]
        route, body = "chat/completions", {"messages": messages, "max_tokens": 64}
    else:
        route, body = "completions", {"prompt": "Once upon a time"}
    data = shlex.quote(json.dumps({"model": name, **body}))
    # The key itself is never printed: this output may be a log.
    advice = " With your key in LLMSERVE_API_KEY:" if keyed else ""
    key = ' -H "Authorization: Bearer $LLMSERVE_API_KEY"' if keyed else ""
    return (
        f"\nServing {', '.join(catalog.listed)} at {url}/v1\n\nTry it.{advice}\n\n"
        f"  curl {url}/v1/{route}{key} -H 'Content-Type: application/json' -d {data}\n"
    )

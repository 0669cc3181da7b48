"""Writes the message that ends start-up: the server's URL, and a request to try."""

import json
import shlex
from typing import Any

from llmserve.routing.table import RoutingTable
from llmserve.routing.text_model import TextModel


def banner(url: str, table: RoutingTable, *, needs_key: bool) -> str:
    # The key itself is never printed: this output may be a log.
    advice = " With your key in LLMSERVE_API_KEY:" if needs_key else ""
    key = ' -H "Authorization: Bearer $LLMSERVE_API_KEY"' if needs_key else ""
    tensor_models, lines = list(table.tensor), []
    path, request = "v1/models", ""
    if tensor_models:
        lines.append(f"Serving {', '.join(tensor_models)} at {url}/v2")
        path = f"v2/models/{tensor_models[0]}"
    if table.listed or not tensor_models:
        lines.append(f"Serving {', '.join(table.listed) or 'no model yet'} at {url}/v1")
    if table.listed:
        path, request = _example(*next(iter(table.listed.items())))
    command = f"curl {url}/{path}{key}{request}"
    return "\n".join(["", *lines, "", f"Try it.{advice}", "", f"  {command}", ""])


def _example(name: str, model: TextModel) -> tuple[str, str]:
    body: dict[str, Any]
    if model.card.classifier and model.card.classifier.reranks:
        route, body = (
            "v1/rerank",
            {"query": "Tides", "documents": ["Bread", "The moon and the sea"]},
        )
    elif model.card.classifier:
        route, body = "classify", {"input": "Hello"}
    elif model.card.embedding_size:
        route, body = "v1/embeddings", {"input": "Hello"}
    elif model.templates:
        messages = [{"role": "user", "content": "Hello"}]
        route, body = "v1/chat/completions", {"messages": messages, "max_tokens": 64}
    else:
        route, body = "v1/completions", {"prompt": "Once upon a time"}
    data = shlex.quote(json.dumps({"model": name, **body}))
    return route, f" -H 'Content-Type: application/json' -d {data}"

"""Counts the JSON schemas in a folder that a real server accepts, and prints why it refuses any.

It is meant for the `data` folder of JSONSchemaBench (github.com/guidance-ai/jsonschemabench).
"""

import argparse
import json
import sys
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import httpx

from benchmarks import servers
from tests.e2e.harness import KEY

# The synthetic engine takes constraints only if it has a text to replay.
_MODEL = {"text": "{}", "step_ms": 0}
_COLUMNS = ("Schemas", "Accepted", "Accepted with `strict`")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.schemas", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR", help="It is searched for *.json.")
    folder = parser.parse_args().folder
    if not (files := sorted(folder.rglob("*.json"))):
        parser.error(f"{folder} holds no .json file")

    counts: dict[str, Counter[str]] = defaultdict(Counter)
    with (
        servers.synthetic_repository(m=_MODEL) as repository,
        servers.llmserve("--model-repository", repository) as server,
        httpx.Client(
            base_url=server.url, headers={"authorization": f"Bearer {KEY}"}, timeout=120
        ) as client,
    ):
        for file in files:
            counts[file.parent.name].update(_columns_for(client, file))

    print(f"| Collection | {' | '.join(_COLUMNS)} |\n|---|---|---|---|")
    for name, row in [*counts.items(), ("All", sum(counts.values(), Counter()))]:
        print(f"| {name} | {' | '.join(f'{row[column]:,}' for column in _COLUMNS)} |")


def _columns_for(client: httpx.Client, file: Path) -> tuple[str, ...]:
    """Returns the columns that a schema counts in. `strict` only adds reasons to refuse one."""
    schema = json.loads(file.read_bytes())
    if _send(client, schema, strict=True).is_success:
        return _COLUMNS
    response = _send(client, schema, strict=False)
    if response.is_success:
        return _COLUMNS[:2]
    print(f"{file}: {response.json()['error']['message']}", file=sys.stderr)
    return _COLUMNS[:1]


def _send(client: httpx.Client, schema: Any, *, strict: bool) -> httpx.Response:
    """Returns a 200 or a 400. One token is asked for, so the reply is cut and never verified."""
    json_schema = {"name": "s", "schema": schema, "strict": strict}
    response_format = {"type": "json_schema", "json_schema": json_schema}
    body = {"model": "m", "prompt": "JSON:", "max_tokens": 1, "response_format": response_format}
    response = client.post("/v1/completions", json=body)
    return response if response.status_code == 400 else response.raise_for_status()


if __name__ == "__main__":
    main()

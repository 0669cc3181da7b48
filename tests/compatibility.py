"""Reads the table in docs/openai-compatibility.md, and builds a request for each of its cells."""

import re
from pathlib import Path
from typing import NamedTuple

from tests.unit.toys import json_schema

PATHS = {
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
    "responses": "/v1/responses",
    "embeddings": "/v1/embeddings",
}
_MINIMAL = {
    "chat": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
    "completions": {"prompt": "Hi", "max_tokens": 2},
    "responses": {"input": "Hi", "max_output_tokens": 2},
    "embeddings": {"input": "Hi"},
}
_LONGER = {"completions": {"prompt": "1 2 3 4"}, "embeddings": {"input": "1 2 3 4"}}
_BEGUN = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]
_TOO_LONG = [{"role": "user", "content": "1 " * 9000}, _BEGUN[1], _BEGUN[0]]
_THINKING = {"chat": {"reasoning_effort": "high"}, "responses": {"reasoning": {"effort": "high"}}}
_TOOLS = {
    "chat": [{"type": "function", "function": {"name": "f"}}],
    "responses": [{"type": "function", "name": "f"}],
}
# Each of these values has an effect. Any field that is not here gets the string "x".
_VALUES = {
    "messages": [{"role": "user", "content": "x"}],
    "stream_options": {
        "include_usage": True,
    },
    "logit_bias": {"5": 1},
    "stop": "e",
    "stop_token_ids": [5],
    "allowed_token_ids": [5],
    "bad_words": ["x"],
    "skip_special_tokens": False,
    "include_stop_str_in_output": True,
    "return_token_ids": True,
    "prompt_logprobs": 1,
    "truncate_prompt_tokens": 3,
    "response_format": json_schema({"const": "long enough to be cut"}),
    "structured_outputs": {"regex": "x{99}"},
    "guided_json": {"const": "long enough to be cut"},
    "guided_regex": "x{99}",
    "guided_choice": ["long enough to be cut"],
    "guided_grammar": 'root ::= "long enough to be cut"',
    "text": {"format": {"type": "json_schema", "schema": {"const": "long enough to be cut"}}},
    "tool_choice": "required",
    "functions": [{"name": "f"}],
    "function_call": {"name": "f"},
    "parallel_tool_calls": False,
    "reasoning_effort": "high",
    "reasoning": {"effort": "high"},
    "chat_template_kwargs": {"enable_thinking": True},
    "thinking_token_budget": 0,
    "add_generation_prompt": False,
    "continue_final_message": True,
    "truncation": "auto",
    "encoding_format": "base64",
    "metadata": {"a": "b"},
    **dict.fromkeys(["max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens"], 1),
    **dict.fromkeys(
        ["n", "seed", "top_k", "top_logprobs", "dimensions", "best_of", "beam_width", "priority"], 2
    ),
    **dict.fromkeys(["stream", "echo", "ignore_eos", "store", "background"], True),
    **dict.fromkeys(["temperature", "top_p", "min_p", "length_penalty"], 0.5),
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "repetition_penalty"], 0.5),
}


class Cell(NamedTuple):
    route: str
    field: str
    verdicts: dict[str, str]

    def __str__(self):
        return f"{self.route}-{self.field}"

    def bodies(self, model, stored_id):
        """Returns a request without the field, and the same request with it."""
        base = {"model": model, **_MINIMAL[self.route]} | {
            "stream_options": {"stream": True},
            "top_logprobs": {"logprobs": True} if self.route == "chat" else {},
            "length_penalty": {"beam_width": 2, "max_tokens": 4},
            "skip_special_tokens": {"max_tokens": 9, "include_stop_str_in_output": True},
            "include_stop_str_in_output": {"stop": "e"},
            "truncate_prompt_tokens": _LONGER.get(self.route, {}),
            "max_completion_tokens": {"max_tokens": None},
            "thinking_token_budget": _THINKING.get(self.route),
            "continue_final_message": {"messages": _BEGUN},
            "truncation": {"input": _TOO_LONG},
            "store": {"store": False},
            "tool_choice": {"tools": _TOOLS.get(self.route)},
            "function_call": {"functions": _VALUES["functions"]},
            "parallel_tool_calls": {"tools": _TOOLS.get(self.route)},
        }.get(self.field, {})
        route_values = {"model": model, "tools": _TOOLS.get(self.route), "logprobs": True}
        route_values["previous_response_id"] = stored_id
        route_values["add_special_tokens"] = self.route == "chat"
        if self.route == "completions":
            route_values["logprobs"] = 1
        return base, base | {self.field: (_VALUES | route_values).get(self.field, "x")}


def _read_table():
    page = (Path(__file__).parents[1] / "docs/openai-compatibility.md").read_text()
    table = page[page.index("| Field |") :].partition("\n\n")[0]
    header, _, *rows = (
        [cell.strip() for cell in row.split("|")[1:-1]] for row in table.split("\n")
    )
    for fields, routes, *verdicts, _ in rows:
        for field in re.findall("`(.+?)`", fields):
            for route in routes.split(", "):
                yield Cell(route, field, dict(zip(header[2:-1], verdicts, strict=True)))


CELLS = list(_read_table())


def untrue_cells(server, engine, embedder):
    """Returns the cells of an engine's column that a server with SmolLM2 as `m` contradicts."""
    untrue = []
    stored = server.http.post(PATHS["responses"], json={"model": "m", **_MINIMAL["responses"]})
    for cell in CELLS:
        model = embedder if cell.route == "embeddings" else "m"
        response = server.http.post(
            PATHS[cell.route], json=cell.bodies(model, stored.json()["id"])[1]
        )
        expected = 200 if cell.verdicts[engine] in ("yes", "inert") else 400
        if response.status_code != expected:
            untrue.append((str(cell), response.text))
    return untrue

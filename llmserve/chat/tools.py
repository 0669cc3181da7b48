"""Describes tools, and words them for a model whose chat template cannot."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from llmserve.constraints.constraint import InputSyntax, OutputFormat
from llmserve.constraints.custom_input import INPUT, PARAMETERS
from llmserve.constraints.subschemas import walk

NO_PARAMETERS = '{"type": "object", "properties": {}}'
# Templates that describe a schema in their own syntax take these keywords to have these types.
_USUAL_TYPES = {
    **dict.fromkeys(("properties", "items"), dict),
    **dict.fromkeys(("required", "enum", "anyOf", "oneOf"), list),
    "description": str,
}
_SYNTAX_NAMES = {"lark": "Lark grammar", "regex": "regular expression"}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None
    parameters: str
    """The JSON Schema is kept as text, so that it can be a key in the cache of constraints."""
    strict: bool
    param: str
    """Names the request field that holds the schema, for errors."""
    given: Mapping[str, Any] = field(default_factory=dict)
    """This is the function as the client wrote it, which is how many templates print it."""
    custom: OutputFormat | None = None
    """A custom tool takes text in this format. The model sees a function of one string."""

    @classmethod
    def for_text(
        cls, name: str, description: str | None, syntax: InputSyntax, grammar: str, param: str
    ) -> Self:
        """Returns a custom tool. Its `grammar` is ignored if the syntax is `text`."""
        rule = f"Pass the text itself as `{INPUT}`."
        if syntax != "text":
            rule += f" It must match this {_SYNTAX_NAMES[syntax]}:\n{grammar}"
        source = PARAMETERS if syntax == "text" else grammar
        custom = OutputFormat("arguments", source, param, input_syntax=syntax)
        described = f"{description}\n\n{rule}" if description else rule
        return cls(name, described, PARAMETERS, False, param, custom=custom)

    @property
    def arguments(self) -> OutputFormat:
        return self.custom or OutputFormat("arguments", self.parameters, self.param, self.strict)

    @property
    def summary(self) -> dict[str, Any]:
        parameters = json.loads(self.parameters)
        return {"name": self.name, "description": self.description or "", "parameters": parameters}

    def serialise(self, required: Iterable[str] = ()) -> dict[str, Any]:
        """Returns the tool as chat templates read it, with at least the `required` fields."""
        function = dict(self.given or self.summary)
        function |= {name: self.summary[name] for name in required if not function.get(name)}
        return {"type": "function", "function": function}

    def simplified(self) -> "Tool":
        """Returns the tool without the parts of its schema on which a chat template may fail."""
        schema = json.loads(self.parameters)
        for _, node in walk(schema):
            for keyword, usual in _USUAL_TYPES.items():
                if not isinstance(node.get(keyword), usual):
                    node.pop(keyword, None)
            if listed := node.get("properties"):
                node["properties"] = {
                    k: v if isinstance(v, dict) else {} for k, v in listed.items()
                }
        text = json.dumps(schema, ensure_ascii=False)
        given = self.given and {**self.given, "parameters": schema}
        return replace(self, parameters=text, given=given)


@dataclass(frozen=True)
class ToolUse:
    """Holds what a request's `tool_choice` and `parallel_tool_calls` allow."""

    allowed: tuple[Tool, ...]
    required: bool = False
    parallel: bool = True


def render_instructions(tools: Sequence[Tool], example: str, trigger: str) -> str:
    """Returns the system prompt for a model whose chat template cannot render tools."""
    listing = (json.dumps(tool.summary, ensure_ascii=False) for tool in tools)
    start = f"start your reply with {trigger}," if trigger else "reply with a call,"
    return "\n".join(
        [
            "You are an assistant that can call tools.",
            *("<tools>", *listing, "</tools>"),
            "",
            f"When a tool can answer the user, do not answer yourself: {start} like this:",
            example,
        ]
    )


def render_results(results: Iterable[str]) -> str:
    """Returns tool results as a user message, for a chat template that cannot render them."""
    # Small models imitate tags, and call the tool again unless they are asked to answer.
    returned = (f"The tool returned: {result}\n\n" for result in results)
    return "".join(returned) + "If that is enough, answer my question in plain words."

"""Tools, and the ways that models write calls to them."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from llmserve.constraints.constraint import OutputFormat

NO_PARAMETERS = '{"type": "object", "properties": {}}'


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None
    parameters: str
    """A JSON Schema as text, so that what is compiled from it can be cached."""
    strict: bool
    param: str
    """Where the schema is in the request."""

    @property
    def arguments(self) -> OutputFormat:
        return OutputFormat("arguments", self.parameters, self.param, self.strict)

    def spell(self) -> dict[str, Any]:
        """In the form that Hugging Face templates read."""
        function = {
            "name": self.name,
            "description": self.description or "",
            "parameters": json.loads(self.parameters),
        }
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolUse:
    """What the model may do with the tools that it is shown."""

    allowed: tuple[Tool, ...]
    required: bool = False
    parallel: bool = True


@dataclass(frozen=True)
class ToolFormat:
    """opening NAME middle ARGUMENTS (between NAME middle ARGUMENTS)* closing"""

    opening: str
    middle: str
    between: str
    closing: str
    markers: tuple[str, ...] = ()
    """The parts of those that a tokenizer may have single tokens for."""
    other_openings: tuple[str, ...] = ()
    """What such models also write. Parsed, but never asked for."""

    @property
    def trigger(self) -> str | None:
        """What tells a call from text. Without one, calls can only be the whole reply."""
        return self.markers[0] if self.markers else None

    def spell(self, calls: Iterable[tuple[str, str]]) -> str:
        bodies = (name + self.middle + arguments for name, arguments in calls)
        return self.opening + self.between.join(bodies) + self.closing


HERMES = ToolFormat(
    opening='<tool_call>\n{"name": "',
    middle='", "arguments": ',
    between='}\n</tool_call>\n<tool_call>\n{"name": "',
    closing="}\n</tool_call>",
    markers=("<tool_call>", "</tool_call>"),
)
LLAMA3 = ToolFormat(
    '{"name": "',
    '", "parameters": ',
    '}; {"name": "',
    "}",
    other_openings=('{"type": "function", "name": "',),
)
MISTRAL = ToolFormat(
    '[TOOL_CALLS] [{"name": "', '", "arguments": ', '}, {"name": "', "}]", ("[TOOL_CALLS]",)
)
# From version 11 of Mistral's tokenizer.
MISTRAL_ARGS = ToolFormat("[TOOL_CALLS]", "[ARGS]", "[TOOL_CALLS]", "", ("[TOOL_CALLS]", "[ARGS]"))


def format_for(template: str, parser: str) -> ToolFormat | None:
    """The model's own format, as `parser` names it or the template betrays it. None is generic."""
    if parser == "mistral" or (parser == "auto" and "[TOOL_CALLS]" in template):
        return MISTRAL_ARGS if "[ARGS]" in template else MISTRAL
    if parser != "auto":
        return {"hermes": HERMES, "llama3": LLAMA3, "generic": None}[parser]
    # Qwen3-Coder and GLM use the same tag, around XML.
    if "<tool_call>" in template and "<function=" not in template and "<arg_key>" not in template:
        return HERMES
    if "<|start_header_id|>" in template and '"parameters"' in template:
        return LLAMA3
    return None


def describe(tools: Sequence[Tool], form: ToolFormat) -> str:
    """Instructions for a model whose template has no place for tools."""
    listing = (json.dumps(tool.spell()["function"], ensure_ascii=False) for tool in tools)
    example = form.spell([("FUNCTION_NAME", '{"PARAMETER": "VALUE"}')])
    start = f"start your reply with {form.trigger}," if form.trigger else "reply with a call,"
    return "\n".join(
        [
            "You are an assistant that can call tools.",
            *("<tools>", *listing, "</tools>"),
            "",
            f"When a tool can answer the user, do not answer yourself: {start} like this:",
            example,
        ]
    )


def report(results: Iterable[str]) -> str:
    """Results, for such a model. Small ones imitate tags, and call again unless they are told."""
    returned = (f"The tool returned: {result}\n\n" for result in results)
    return "".join(returned) + "If that is enough, answer my question in plain words."

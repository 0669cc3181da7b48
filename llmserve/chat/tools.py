"""Describes tools, and the formats in which models write calls to them."""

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
    """The JSON Schema is kept as text, so that it can be a key in the cache of constraints."""
    strict: bool
    param: str
    """Names the request field that holds the schema, for errors."""

    @property
    def arguments(self) -> OutputFormat:
        return OutputFormat("arguments", self.parameters, self.param, self.strict)

    def serialise(self) -> dict[str, Any]:
        """Returns the tool as the dictionary that Hugging Face templates read."""
        function = {
            "name": self.name,
            "description": self.description or "",
            "parameters": json.loads(self.parameters),
        }
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolUse:
    """Holds what a request's `tool_choice` and `parallel_tool_calls` allow."""

    allowed: tuple[Tool, ...]
    required: bool = False
    parallel: bool = True


@dataclass(frozen=True)
class ToolFormat:
    """Calls read `opening NAME middle ARGUMENTS (between NAME middle ARGUMENTS)* closing`."""

    opening: str
    middle: str
    between: str
    closing: str
    markers: tuple[str, ...] = ()
    """A tokenizer may have a single token for each of these parts of the format."""
    other_openings: tuple[str, ...] = ()
    """The parser accepts these in place of `opening`, but no grammar or prompt asks for them."""

    @property
    def trigger(self) -> str | None:
        """Returns the marker that starts a call. Without one, no text can come before a call."""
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
# Mistral's tokenizers use this format from version 11.
MISTRAL_ARGS = ToolFormat("[TOOL_CALLS]", "[ARGS]", "[TOOL_CALLS]", "", ("[TOOL_CALLS]", "[ARGS]"))


def tool_format_for(template: str, parser: str) -> ToolFormat | None:
    """Returns the format that `parser` names or the template uses, or None for the generic one."""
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


def render_instructions(tools: Sequence[Tool], tool_format: ToolFormat) -> str:
    """Returns the system prompt for a model whose chat template cannot render tools."""
    listing = (json.dumps(tool.serialise()["function"], ensure_ascii=False) for tool in tools)
    example = tool_format.spell([("FUNCTION_NAME", '{"PARAMETER": "VALUE"}')])
    trigger = tool_format.trigger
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

"""A reply's shape as one plain constraint, for engines that cannot read our grammars."""

import json
from dataclasses import replace
from typing import Any

from llmserve.chat.output import OutputSpec
from llmserve.chat.tools import ToolFormat
from llmserve.constraints.constraint import Constraint, OutputFormat
from llmserve.constraints.portable_schema import PortableSchemas
from llmserve.protocol.errors import Unsupported
from llmserve.protocol.tasks import Guide

# No schema can describe a model's own format, so a call that is enforced is plain JSON.
_ONE_CALL = ToolFormat('{"name": "', '", "arguments": ', '}; {"name": "', "}")
_LIST_OF_CALLS = ToolFormat('[{"name": "', '", "arguments": ', '}, {"name": "', "}]")


def guided(output: OutputSpec) -> tuple[OutputSpec, Guide | None]:
    """The guide, and the shape that a reply has under it."""
    if not (output.answer or output.call_required):
        for tool in (each.wanted for each in output.tools.values() if each.wanted.strict):
            param = tool.param.removesuffix("parameters") + "strict"
            raise Unsupported(param, "this backend enforces a call only if one is required")
        return output, None
    param = (
        "tool_choice" if output.call_required or not output.answer else output.answer.wanted.param
    )
    if output.thinking and (output.thinking.begun or output.must_think):
        reason = "this backend cannot enforce it after reasoning; turn reasoning off"
        raise Unsupported(param, reason)
    form = _LIST_OF_CALLS if output.parallel_calls else _ONE_CALL
    return replace(output, thinking=None, tool_format=form), _guide(output)


def _guide(output: OutputSpec) -> Guide:
    answer = None if output.call_required else output.answer
    if answer and answer.schema is None:
        return _pattern(answer.wanted, beside_tools=bool(output.tools))
    portable = PortableSchemas()

    def rewritten(constraint: Constraint) -> Any:
        wanted = constraint.wanted
        return portable.add(constraint.schema or {}, wanted.param, strict=wanted.strict)

    replies = [rewritten(answer)] if answer else []
    if calls := [_call(name, rewritten(arguments)) for name, arguments in output.tools.items()]:
        listed = {"type": "array", "items": _any_of(calls), "minItems": 1}
        replies.append(listed if output.parallel_calls else _any_of(calls))
    definitions = {"$defs": portable.definitions} if portable.definitions else {}
    return Guide("json", json.dumps(_any_of(replies) | definitions, ensure_ascii=False))


def _pattern(wanted: OutputFormat, *, beside_tools: bool) -> Guide:
    if beside_tools:
        raise Unsupported(wanted.param, "this backend cannot enforce it beside tools")
    if wanted.kind == "grammar" and "::=" not in wanted.source:
        raise Unsupported(wanted.param, "this backend reads GBNF, but not Lark")
    assert wanted.kind != "arguments"
    return Guide(wanted.kind, wanted.source)


def _call(name: str, arguments: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {"name": {"type": "string", "enum": [name]}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


def _any_of(schemas: list[dict[str, Any]]) -> dict[str, Any]:
    return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}

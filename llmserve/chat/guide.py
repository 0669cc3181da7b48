"""Builds one guided-decoding constraint for a backend that cannot read our Lark grammars."""

import json
from dataclasses import replace
from typing import Any

from llmserve.chat.formats.description import NAME, CallFormat, OutputSpec, ReplyFormat
from llmserve.constraints.constraint import Constraint, OutputFormat
from llmserve.constraints.portable_schema import PortableSchemas
from llmserve.protocol.errors import Unsupported
from llmserve.protocol.tasks import Guide

# No schema can describe a model's own format, so a call that is enforced is plain JSON.
_CALL = f'{{"name": "{NAME}", "arguments": '
_ONE_CALL = ReplyFormat(CallFormat((_CALL,), (), ("}",)))
_LIST_OF_CALLS = ReplyFormat(CallFormat((f"[{_CALL}",), (f"}}, {_CALL}",), ("}]",)))


def build_guide(output: OutputSpec) -> tuple[OutputSpec, Guide | None]:
    """Returns the output spec that a guided reply follows, and the guide if one is needed."""
    if custom := [tool.requested for tool in output.tools.values() if tool.input]:
        raise Unsupported(custom[0].param, "this backend cannot enforce a custom tool's grammar")
    if not (output.answer or output.call_required):
        if strict := [tool.requested for tool in output.tools.values() if tool.requested.strict]:
            param = strict[0].param.removesuffix("parameters") + "strict"
            raise Unsupported(param, "this backend enforces a tool call only if one is required")
        return output, None
    answer = None if output.call_required else output.answer
    if output.start == "reasoning" or (output.may_reason and output.reasoning_required):
        reason = "this backend cannot enforce it after reasoning; turn reasoning off"
        raise Unsupported(answer.requested.param if answer else "tool_choice", reason)
    reply = _LIST_OF_CALLS if output.parallel_calls else _ONE_CALL
    return replace(output, format=reply, start="body"), _schema_guide(output, answer)


def _schema_guide(output: OutputSpec, answer: Constraint | None) -> Guide:
    if answer and answer.schema is None:
        return _pattern_guide(answer.requested, has_tools=bool(output.tools))
    portable = PortableSchemas()

    def rewrite(constraint: Constraint) -> Any:
        requested = constraint.requested
        return portable.add(constraint.schema or {}, requested.param, strict=requested.strict)

    replies = [rewrite(answer)] if answer else []
    if calls := [_call_schema(name, rewrite(tool)) for name, tool in output.tools.items()]:
        array = {"type": "array", "items": _any_of(calls), "minItems": 1}
        replies.append(array if output.parallel_calls else _any_of(calls))
    definitions = {"$defs": portable.definitions} if portable.definitions else {}
    return Guide("json", json.dumps(_any_of(replies) | definitions, ensure_ascii=False))


def _pattern_guide(requested: OutputFormat, *, has_tools: bool) -> Guide:
    if has_tools:
        raise Unsupported(requested.param, "this backend cannot enforce it together with tools")
    if requested.kind == "grammar" and "::=" not in requested.source:
        raise Unsupported(requested.param, "this backend reads GBNF grammars, but not Lark")
    assert requested.kind != "arguments"
    return Guide(requested.kind, requested.source)


def _call_schema(name: str, arguments: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {"name": {"type": "string", "enum": [name]}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


def _any_of(schemas: list[dict[str, Any]]) -> dict[str, Any]:
    return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}

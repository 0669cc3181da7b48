"""Checks schemas, tool calls and reasoning.

The prompts ask for something other than what the fields demand, so that a model cannot make up for
a server that ignores them. The schema has few and short instances, so that any model can end one.
"""

import contextlib
import json
from functools import partial
from typing import Any

import jsonschema_rs

from llmserve.check.model import Model, user
from llmserve.check.outcomes import Failed, NotApplicable, excerpt
from llmserve.check.replies import Call, Reply

_GREETING = "Say hello in one short sentence."
_PROMPT = user(_GREETING)
_SCHEMA = {
    "type": "object",
    "properties": {"shelf": {"type": "string", "enum": ["K7", "Q2"]}, "full": {"type": "boolean"}},
    "required": ["shelf", "full"],
    "additionalProperties": False,
}
_LONGEST_INSTANCE = len('{"shelf":"K7","full":false}')
_TOOL_NAME = "record_stock"
_FUNCTION = {"name": _TOOL_NAME, "description": "Records a shelf's state.", "parameters": _SCHEMA}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_RESULT_WORDS = 20
# A reply's markers and its end take a few tokens that clients never see.
_HIDDEN_TOKENS = 16


def check_schema(model: Model) -> str:
    schema = {"name": "stock", "schema": _SCHEMA}
    response_format = {"type": "json_schema", "json_schema": schema}
    send = partial(model.chat, [_PROMPT]) if model.formats else partial(model.complete, _GREETING)
    reply = send(response_format=response_format, temperature=0, **model.room_to_answer)
    _require_answer(reply, reply.content)
    if not _is_instance(reply.content):
        raise Failed(f"The reply {excerpt(reply.content)} does not match the schema.")
    return f"The reply {excerpt(reply.content)} matches the schema."


def check_tool_loop(model: Model) -> str:
    fields = {"tool_choice": "required", "parallel_tool_calls": False} | model.room_to_answer
    reply = model.chat([_PROMPT], tools=_TOOLS, temperature=0, stream=True, **fields)
    call = _only_call(reply)

    turn = {"role": "assistant", "content": reply.content, "tool_calls": [call.serialise()]}
    if reply.reasoning:
        turn["reasoning_content"] = reply.reasoning

    def follow_up(result: str, **fields: Any) -> Reply:
        messages = [_PROMPT, turn, {"role": "tool", "tool_call_id": call.id, "content": result}]
        return model.chat(messages, tools=_TOOLS, temperature=0, **fields)

    # A poor model may ignore a result, but the prompt's length shows whether it was given one.
    short, long = (follow_up("done " * words, max_tokens=1) for words in (1, 1 + _RESULT_WORDS))
    if long.usage.prompt_tokens - short.usage.prompt_tokens < _RESULT_WORDS:
        raise Failed("The tool's result did not reach the prompt.")
    if follow_up("done", tool_choice="none", max_tokens=16).calls:
        raise Failed("The reply has a call, though 'tool_choice' is 'none'.")
    return f"The call had the arguments {excerpt(call.arguments)}, and its result was read."


def _only_call(reply: Reply) -> Call:
    calls = list(reply.calls.values())
    if len(calls) > 1:
        raise Failed(f"The reply has {len(calls)} calls, though 'parallel_tool_calls' is false.")
    _require_answer(reply, calls[0].arguments if calls else reply.content)
    if not calls:
        raise Failed(f"A call was required, but the reply is {excerpt(reply.content)}.")
    (call,) = calls
    if call.name != _TOOL_NAME or not _is_instance(call.arguments):
        raise Failed(f"The call {excerpt(call.name + call.arguments)} does not match the tool.")
    if not call.id:
        raise Failed("The call has no id.")
    if reply.finish_reason != "tool_calls":
        raise Failed(f"The call ended in '{reply.finish_reason}', not in 'tool_calls'.")
    return call


def check_thinking(model: Model) -> str:
    if not (markers := model.reasoning):
        raise NotApplicable("The model does not think.")
    question = [user("What is 17 plus 26?")]
    on = model.chat(question, temperature=0, stream=True, **model.room_to_answer)
    for marker in filter(None, (markers.starts_with, markers.ends_with)):
        if marker in on.content:
            raise Failed(f"The marker {excerpt(marker)} is in the reply's content.")
    if on.usage.completion_tokens > len(on.text.encode()) + _HIDDEN_TOKENS:
        raise Failed(f"Of {on.usage.completion_tokens} tokens, only {excerpt(on.text)} arrived.")

    off = None
    with contextlib.suppress(NotApplicable):  # Some models cannot stop thinking.
        off = model.chat(question, temperature=0, reasoning_effort="none", max_tokens=16)
    if off and off.reasoning.strip():
        raise Failed("The reply has reasoning, though 'reasoning_effort' is 'none'.")
    if not on.reasoning.strip():
        if off and off.usage.prompt_tokens == on.usage.prompt_tokens:
            raise Failed("'reasoning_effort' changed neither the prompt nor the reply.")
        raise NotApplicable("The model chose not to think.")
    switch = "the effort 'none' turned it off" if off else "the model cannot turn it off"
    return f"The reasoning came apart from the content, and {switch}."


def _require_answer(reply: Reply, answer: str) -> None:
    """Raises `NotApplicable` if the model spent its tokens on reasoning or on whitespace."""
    written = "".join(answer.split())
    may_be_valid = written[:1] in ("", "{") and len(written) <= _LONGEST_INSTANCE
    if reply.finish_reason == "length" and may_be_valid:
        raise NotApplicable(f"The model did not finish in {reply.usage.completion_tokens} tokens.")


def _is_instance(text: str) -> bool:
    try:
        return jsonschema_rs.is_valid(_SCHEMA, json.loads(text))
    except (ValueError, RecursionError):
        return False

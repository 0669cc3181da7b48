"""Says what a model would write, by rendering its turn with transformers' `apply_chat_template`.

This shares no code with `llmserve.chat`, so that the two cannot agree by sharing a mistake.
"""

import copy
import json
import os
import re
from functools import cached_property
from typing import NamedTuple

from jinja2.exceptions import SecurityError
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import _compile_jinja_template

from llmserve.routing.text_model import PromptOptions
from tests.formats import corpus
from tests.replies import chat_chunks, chat_reply
from tests.unit.conftest import Api

QUESTION = {"role": "user", "content": "What is it like in Oslo?"}


class Turn(NamedTuple):
    content: str = ""
    reasoning: str = ""
    calls: tuple = ()
    """Each call is a tool's name and its arguments."""


def tool(name, properties, required=(), **schema):
    parameters = {"type": "object", "properties": properties, "required": list(required), **schema}
    function = {"name": name, "description": f"Calls {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


WEATHER = tool(
    "get_weather",
    {
        "city": {"type": "string", "description": "A city."},
        "days": {"type": "integer", "description": "How many."},
    },
    ["city"],
)
CLOCK = tool("get_time", {})
OSLO = "get_weather", {"city": "Oslo", "days": 2}
LIMA = "get_weather", {"city": "Lima"}


class Model:
    """Serves a real template over a scripted backend, and renders it with transformers too."""

    def __init__(self, source, markers="special", options=None, **changes):
        self.source = source
        self.card = card = corpus.card_for(source, markers, **changes)
        self.api = Api(card, options or PromptOptions())
        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer.from_str(card.tokenizer.json),
            chat_template=source,
            **card.tokenizer.special_tokens,
        )
        self._end = "|".join(map(re.escape, self.tokenizer.convert_ids_to_tokens(card.end_tokens)))

    @cached_property
    def thinking_on(self):
        """These are the variables that a request for high effort should set."""
        variables = {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}
        if "xhigh" in self.source and "'high'" not in self.source.replace('"', "'"):
            variables["reasoning_effort"] = "xhigh"
        if "thinking_mode" in self.source:
            variables["thinking_mode"] = "enabled" if "enabled" in self.source else "thinking"
        return variables

    def conversation(self, items, key="reasoning_content"):
        """Returns messages as a client sends them and as the template wants them.

        Each `Turn` among the items is followed by a result for each of its calls.
        """
        sent, wanted = [], []
        for item in items:
            if not isinstance(item, Turn):
                sent, wanted = [*sent, item], [*wanted, item]
                continue
            message = self.message(item, sum(each["role"] == "tool" for each in sent))
            calls = copy.deepcopy(message.get("tool_calls", []))
            for call, (_, arguments) in zip(calls, item.calls, strict=True):
                call["function"]["arguments"] = json.dumps(arguments)
            results = [{"role": "tool", "tool_call_id": c["id"], "content": "-3 C"} for c in calls]
            turn = {
                "content": item.content,
                key: item.reasoning or None,
                "tool_calls": calls or None,
            }
            sent += [{"role": "assistant", **turn}, *results]
            wanted += [message, *results]
        return sent, wanted

    def message(self, turn, earlier_calls=0):
        """Returns a turn as this template wants it, with its reasoning under every usual key."""
        keys = ("reasoning_content", "reasoning", "thinking") if turn.reasoning else ()
        written = {"role": "assistant", "content": turn.content}
        written |= dict.fromkeys(keys, turn.reasoning)
        if not turn.content and "<|content_text|>" in self.source:
            written["content"] = None  # Inkling's template writes a message for an empty string.
        if turn.reasoning and re.search(r"\[(THINK|PONDER)\]", self.source):
            thinking = {"type": "thinking", "thinking": turn.reasoning}
            written["content"] = [thinking, {"type": "text", "text": turn.content}]
        calls = [self._call(index, *call) for index, call in enumerate(turn.calls, earlier_calls)]
        return written | ({"tool_calls": calls} if calls else {})

    def _call(self, index, name, arguments):
        # Kimi's models name the tool in the call's id.
        is_kimi = "_argument_begin|>" in self.source
        call_id = f"functions.{name}:{index}" if is_kimi else f"call{index:05}"
        function = {
            "name": name,
            "arguments": json.dumps(arguments) if self._wants_text else arguments,
        }
        return {"id": call_id, "type": "function", "function": function}

    @cached_property
    def _wants_text(self):
        """Such a template fails on arguments that are an object, or prints them as Python does."""
        call = {
            "id": "call00000",
            "type": "function",
            "function": {"name": "f", "arguments": {"k": "v"}},
        }
        turn = {"role": "assistant", "content": "", "reasoning_content": "-", "tool_calls": [call]}
        try:
            return "{'k': 'v'}" in self.render([QUESTION, turn], [WEATHER])
        except (TypeError, SecurityError):
            return True

    async def formats(self):
        return (await self.api.get("/v1/models/toy")).json()["formats"]

    def render(self, messages, tools, **variables):
        # Kimi's templates append to lists, which transformers' sandbox forbids.
        _compile_jinja_template(self.source).environment.is_safe_attribute = lambda *_: True
        return self.tokenizer.apply_chat_template(messages, tools, tokenize=False, **variables)

    def writes(self, turn, tools, **variables):
        """Returns the turn as it follows the prompt, without its end token."""
        variables = self.thinking_on | variables
        prompt = self.render([QUESTION], tools, add_generation_prompt=True, **variables)
        whole = self.render([QUESTION, self.message(turn)], tools, **variables)
        question = rf"(?s).*{re.escape(QUESTION['content'])}(\s*({self._end})\s*)?"
        prompt, whole = (text[re.match(question, text).end() :] for text in (prompt, whole))
        shared = re.sub(r"<[^<>]*$", "", os.path.commonprefix([prompt, whole]))  # noqa: RUF071
        text, opened = whole[len(shared) :], re.search(r"<([\w:]*(think|ponder))>\s*$", prompt)
        if opened and f"</{opened[1]}>" not in text:
            # The prompt opens reasoning that the template leaves out of history.
            text = f"{turn.reasoning}\n</{opened[1]}>\n{text}"
        return re.split(self._end, text)[0]

    async def answers(self, text, **fields):
        """Replays `text` as the model's reply, and returns what a client makes of it."""
        self.api.backend.replies = [text]
        fields = {"messages": [QUESTION], "reasoning_effort": "high"} | fields
        choice = chat_reply(await self.api.chat(**fields)).choices[0]
        reply = choice.message
        calls = [(c.function.name, c.function.arguments) for c in reply.tool_calls or ()]
        assert choice.finish_reason == ("tool_calls" if calls else "stop")
        reasoning = reply.model_extra.get("reasoning_content") or ""
        assert reasoning == (reply.model_extra.get("reasoning") or "")
        whole = reply.content or "", reasoning, calls
        assert _folded(chat_chunks(await self.api.chat(**fields, stream=True))) == whole
        parsed = tuple((name, json.loads(arguments)) for name, arguments in calls)
        return Turn(whole[0].strip(), reasoning.strip(), parsed)


def _folded(chunks):
    content, reasoning, calls = "", "", []
    for delta in (choice.delta for chunk in chunks for choice in chunk.choices):
        content += delta.content or ""
        reasoning += delta.model_extra.get("reasoning_content") or ""
        for call in delta.tool_calls or ():
            if call.id:
                calls.append((call.function.name, ""))
            name, arguments = calls[call.index]
            calls[call.index] = name, arguments + call.function.arguments
    return content, reasoning, calls

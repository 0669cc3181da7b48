"""Serves /v1/chat/completions."""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar, assert_never

from pydantic import Field

from llmserve.api.encoding import Encoder, encode_json
from llmserve.api.openai.chunks import ChunkEncoder, token_text
from llmserve.api.openai.fields import IGNORED_FIELDS, Effort, GenerationBody, ThinkingBudget
from llmserve.api.openai.messages import ChatMessages
from llmserve.api.openai.prefill import WithPrefill
from llmserve.api.openai.tools import (
    ChatToolChoice,
    ChatTools,
    FunctionChoice,
    Functions,
    read_chat_tools,
    tool_use,
)
from llmserve.api.parsing import Integer
from llmserve.chat.tools import Tool, ToolUse
from llmserve.constraints.custom_input import InputReader
from llmserve.decoding.events import (
    CallDelta,
    CallStart,
    Choice,
    CollectedCall,
    Event,
    Finish,
    FinishReason,
    OutputTokens,
    PromptTokens,
    Reasoning,
    Text,
    TokenLogprob,
    Usage,
    fold,
)
from llmserve.inference.chat import Chat, prepare_chat
from llmserve.inference.job import Job
from llmserve.protocol.errors import InvalidRequest
from llmserve.routing.text_model import TextModel
from llmserve.tokenization.vocabulary import Vocabulary

_PLACEHOLDER = "____"
_ROLE = {"role": "assistant", "content": ""}
# Clients know reasoning by DeepSeek's name for it, or by vLLM's and OpenRouter's.
_TEXT_FIELDS: dict[str | int, tuple[str, ...]] = {
    "content": ("content",),
    "reasoning": ("reasoning_content", "reasoning"),
}
_TokenLimit = Annotated[Integer, Field(ge=1)]


class ChatBody(GenerationBody, WithPrefill):
    ignored_fields: ClassVar = IGNORED_FIELDS | {"prediction"}
    no_op_values: ClassVar = GenerationBody.no_op_values | {
        "echo": (False,),
        "include_reasoning": (True,),
        "length_penalty": (1,),
        "return_assistant_tokens_mask": (False,),
        "return_prompt_text": (False,),
        "modalities": (["text"],),
        "store": (False,),
        "verbosity": ("medium",),
    }

    messages: ChatMessages
    max_completion_tokens: _TokenLimit | None = None
    max_tokens: _TokenLimit | None = None
    logprobs: bool = False
    top_logprobs: Annotated[Integer, Field(ge=0, le=20)] = 0
    tools: ChatTools = Field(default_factory=list)
    tool_choice: ChatToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: Functions = Field(default_factory=list)
    function_call: FunctionChoice = "auto"
    reasoning_effort: Effort | None = None
    thinking_token_budget: ThinkingBudget = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def prepare(self, model: TextModel) -> tuple[Job, Encoder]:
        if self.top_logprobs and not self.logprobs:
            message = "'top_logprobs' needs 'logprobs' to be true."
            raise InvalidRequest(message, param="top_logprobs")
        limit = self.max_completion_tokens or self.max_tokens
        param = "max_completion_tokens" if self.max_completion_tokens else "max_tokens"
        options = self.options(
            max_tokens=limit,
            max_tokens_param=param,
            logprobs=self.top_logprobs if self.logprobs else None,
            top_logprobs_param="top_logprobs",
        )
        tools, use = self._tools()
        chat = Chat(
            [message.read() for message in self.messages],
            tools=tools,
            use=use,
            template_variables=self.chat_template_kwargs,
            effort=self.reasoning_effort,
            thinking_budget=self.thinking_token_budget,
        )
        job = prepare_chat(model, self.with_ending(chat), options)
        return job, ChatEncoder(self, model.vocabulary, {t.name for t in tools if t.custom})

    def _tools(self) -> tuple[list[Tool], ToolUse]:
        """Reads `tools` and `tool_choice`, or their deprecated forms, which allow one call."""
        has_old = self.functions or self.function_call != "auto"
        if not has_old:
            tools = read_chat_tools(self.tools)
            return tools, tool_use(tools, self.tool_choice, parallel=self.parallel_tool_calls)
        if self.tools or self.tool_choice != "auto":
            old = "functions" if self.functions else "function_call"
            new = "tools" if self.tools else "tool_choice"
            raise InvalidRequest(f"'{old}' cannot be used together with '{new}'.", param=old)
        tools = [each.read(f"functions[{index}]") for index, each in enumerate(self.functions)]
        params = "functions", "function_call"
        return tools, tool_use(tools, self.function_call, parallel=False, params=params)


class ChatEncoder(ChunkEncoder):
    is_prompt_in_choice = False

    def __init__(
        self, body: ChatBody, vocabulary: Vocabulary, custom_tools: Collection[str] = ()
    ) -> None:
        self._body, self._custom_tools = body, custom_tools
        self._inputs: dict[tuple[int, str | int], InputReader] = {}
        """Each call to a custom tool has a reader, under its choice and its index."""
        self._templates: dict[tuple[int, str | int], list[bytes]] = {}
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        extra = {"usage": None} if body.stream_options.include_usage else {}
        super().__init__(body, vocabulary, "chatcmpl-", kind, **extra)

    def full_reply(self, events: list[Event], usage: Usage) -> dict[str, Any]:
        choices = [
            {
                "index": index,
                "message": self._message(choice),
                "logprobs": _logprobs(choice.logprobs) if self._body.logprobs else None,
                "finish_reason": self._reason(choice.reason),
            }
            for index, choice in enumerate(fold(events))
        ]
        return self.reply(choices, events, usage)

    def start(self, usage: Usage) -> bytes:
        if self.details:  # Each choice's first chunk has to wait for its prompt's details.
            return b""
        return b"".join(self._delta(index, _ROLE) for index in range(self._body.n))

    def event(self, event: Event) -> bytes:
        match event:
            case Text() if not event.logprobs:
                return self._text_delta(event.choice, "content", event.text)
            case CallDelta():
                reader = self._inputs.get((event.choice, event.index))
                text = reader.feed(event.arguments) if reader else event.arguments
                return self._text_delta(event.choice, event.index, text) if text else b""
            case Reasoning():
                return self._text_delta(event.choice, "reasoning", event.text)
            case Text():
                logprobs = _logprobs(event.logprobs or [])
                return self._delta(event.choice, {"content": event.text}, logprobs)
            case CallStart():
                if event.name in self._custom_tools:
                    self._inputs[event.choice, event.index] = InputReader()
                call = {"index": event.index, **self._call(CollectedCall(event.id, event.name))}
                return self._delta(event.choice, self._with_calls([call]))
            case Finish():
                return self._delta(event.choice, {}, reason=self._reason(event.reason))
            case PromptTokens() | OutputTokens():
                assert self.details
                self.details.add(event)
                return self._delta(event.choice, _ROLE) if isinstance(event, PromptTokens) else b""
            case _:
                assert_never(event)

    def _text_delta(self, index: int, target: str | int, text: str) -> bytes:
        """Encodes more text for a field or a call's index. The rest of the chunk is cached."""
        if not (template := self._templates.get((index, target))):
            if self.details:  # These differ in each chunk.
                return self._delta(index, self._with_text(index, target, text))
            delta = self._with_text(index, target, _PLACEHOLDER)
            template = self._delta(index, delta).rsplit(encode_json(_PLACEHOLDER), len(delta))
            self._templates[index, target] = template
        return encode_json(text).join(template)

    def _delta(self, index: int, delta: Any, logprobs: Any = None, reason: Any = None) -> bytes:
        choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}
        return self.chunk(choice)

    def _with_text(self, index: int, target: str | int, text: str) -> dict[str, Any]:
        if fields := _TEXT_FIELDS.get(target):
            return dict.fromkeys(fields, text)
        if (index, target) in self._inputs:
            return self._with_calls([{"index": target, "custom": {"input": text}}])
        return self._with_calls([{"index": target, "function": {"arguments": text}}])

    def _message(self, choice: Choice) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": choice.text, "refusal": None}
        if choice.reasoning:
            message |= dict.fromkeys(_TEXT_FIELDS["reasoning"], choice.reasoning)
        if choice.calls:
            message["content"] = choice.text or None
            message |= self._with_calls(list(map(self._call, choice.calls)))
        return message

    def _call(self, call: CollectedCall) -> dict[str, Any]:
        if call.name in self._custom_tools:
            custom = {"name": call.name, "input": InputReader().feed(call.arguments)}
            return {"id": call.id, "type": "custom", "custom": custom}
        function = {"name": call.name, "arguments": call.arguments}
        return {"id": call.id, "type": "function", "function": function}

    def _with_calls(self, calls: list[dict[str, Any]]) -> dict[str, Any]:
        if self._body.functions:
            return {"function_call": calls[0]["function"]}
        return {"tool_calls": calls}

    def _reason(self, reason: FinishReason | None) -> str | None:
        return "function_call" if reason == "tool_calls" and self._body.functions else reason


def _logprobs(tokens: list[TokenLogprob]) -> dict[str, Any]:
    def entry(piece: bytes, logprob: float | None) -> dict[str, Any]:
        return {"token": token_text(piece), "logprob": logprob, "bytes": list(piece)}

    content = [
        entry(token.piece, token.logprob)
        | {"top_logprobs": [entry(*other) for other in token.top_logprobs]}
        for token in tokens
    ]
    return {"content": content, "refusal": None}

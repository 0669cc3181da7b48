"""Reads the body of a request to /v1/responses, and prepares its generation."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from llmserve.api.encoding import Encoder
from llmserve.api.openai.fields import (
    IGNORED_FIELDS,
    VLLM_DEFAULTS,
    CacheSalt,
    Effort,
    Priority,
    Probability,
    Temperature,
)
from llmserve.api.openai.formats import JsonObjectFormat, JsonSchema, TextFormat
from llmserve.api.openai.messages import MAX_MESSAGES
from llmserve.api.openai.responses.encoder import ResponseEncoder
from llmserve.api.openai.responses.items import InputItem, conversation
from llmserve.api.openai.responses.tools import (
    OptionalHostedTool,
    ResponsesTool,
    ResponsesToolChoice,
    flattened,
)
from llmserve.api.openai.tools import MAX_TOOLS, tool_use
from llmserve.api.parsing import Integer, ModelBody, RequestObject
from llmserve.chat.conversation import Message
from llmserve.inference.chat import Chat, prepare_chat
from llmserve.inference.job import GenerationOptions, Job
from llmserve.protocol.errors import InvalidRequest
from llmserve.protocol.tasks import Sampling
from llmserve.routing.text_model import TextModel


class JsonSchemaFormat(JsonSchema):
    type: Literal["json_schema"]


class TextOptions(RequestObject):
    no_op_values: ClassVar = {"verbosity": ("medium",)}

    format: Annotated[
        TextFormat | JsonObjectFormat | JsonSchemaFormat, Field(discriminator="type")
    ] = TextFormat(type="text")


class Reasoning(RequestObject):
    # The reasoning itself is returned, so `auto` needs no summary.
    no_op_values: ClassVar = {"summary": ("auto",), "context": ("auto",)}

    effort: Effort | None = None


class ResponsesBody(ModelBody):
    # `max_tool_calls` limits hosted tools, which never run.
    ignored_fields: ClassVar = IGNORED_FIELDS - {"metadata"} | {"max_tool_calls"}
    no_op_values: ClassVar = VLLM_DEFAULTS | {
        "enable_response_messages": (False,),
        "ignore_eos": (False,),
        "include_reasoning": (True,),
        "include_stop_str_in_output": (False,),
        "skip_special_tokens": (True,),
        "stop": ([],),
        "stop_token_ids": ([],),
        "background": (False,),
        "store": (False,),
        "truncation": ("disabled",),
        "top_logprobs": (0,),
        "include": ([], ["reasoning.encrypted_content"]),
        "stream_options": ({}, {"include_obfuscation": False}),
    }

    input: str | Annotated[list[InputItem], Field(max_length=MAX_MESSAGES)]
    instructions: str | None = None
    stream: bool = False
    max_output_tokens: Annotated[Integer, Field(ge=1)] | None = None
    temperature: Temperature | None = None
    top_p: Probability | None = None
    text: TextOptions = TextOptions()
    tools: Annotated[list[ResponsesTool], Field(max_length=MAX_TOOLS, default_factory=list)]
    tool_choice: ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    metadata: dict[str, Any] = Field(default_factory=dict)
    priority: Priority = 0
    cache_salt: CacheSalt | None = None

    def prepare(self, model: TextModel) -> tuple[Job, Encoder]:
        functions = list(flattened(self.tools))
        tools = [tool for tool, _ in functions]
        chat = Chat(
            self._messages(),
            "input",
            tools,
            tool_use(tools, self.tool_choice, parallel=self.parallel_tool_calls),
            self.chat_template_kwargs,
            self.reasoning.effort,
            "reasoning.effort",
        )
        options = GenerationOptions(
            self.model_dump(include={"temperature", "top_p"}, exclude_none=True),
            max_tokens=self.max_output_tokens,
            max_tokens_param="max_output_tokens",
            format=self.text.format.read("text.format"),
            priority=self.priority,
            cache_salt=self.cache_salt,
        )
        job = prepare_chat(model, chat, options)
        call_names = {tool.name: fields for tool, fields in functions}
        return job, ResponseEncoder(self._settings(job.tasks[0].sampling), call_names)

    def _messages(self) -> list[Message]:
        items = self.input
        given = [Message("user", items)] if isinstance(items, str) else conversation(items)
        messages = [Message("system", self.instructions), *given] if self.instructions else given
        if not messages:
            raise InvalidRequest("'input' holds no message.", param="input")
        return messages

    def _settings(self, sampling: Sampling) -> dict[str, Any]:
        """Returns the settings that took effect, which every response repeats."""
        offered = [tool for tool in self.tools if not isinstance(tool, OptionalHostedTool)]
        choice = self.tool_choice
        tool_choice = choice if isinstance(choice, str) else choice.model_dump(exclude_none=True)
        return {
            "model": self.model,
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "text": self.text.model_dump(by_alias=True, exclude_none=True),
            "tools": [tool.model_dump() for tool in offered],
            "tool_choice": tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning": {"effort": self.reasoning.effort},
            "metadata": self.metadata,
        }

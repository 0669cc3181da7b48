"""Reads the body of a request to /v1/responses, and prepares its generation."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field

from llmserve.api.openai.fields import (
    IGNORED_FIELDS,
    VLLM_DEFAULTS,
    CacheSalt,
    Effort,
    Priority,
    Probability,
    Temperature,
    ThinkingBudget,
)
from llmserve.api.openai.formats import JsonObjectFormat, JsonSchema, TextFormat
from llmserve.api.openai.messages import MAX_MESSAGES
from llmserve.api.openai.responses.encoder import ResponseEncoder
from llmserve.api.openai.responses.items import InputItem, ItemReference, MessageItem, conversation
from llmserve.api.openai.responses.tools import (
    OptionalHostedTool,
    ResponsesTool,
    ResponsesToolChoice,
    flattened,
)
from llmserve.api.openai.responses.truncation import prepare_truncated
from llmserve.api.openai.tools import MAX_TOOLS, tool_use
from llmserve.api.parsing import Integer, ModelBody, RequestObject
from llmserve.chat.conversation import Message
from llmserve.inference.chat import Chat, prepare_chat
from llmserve.inference.job import GenerationOptions, Job
from llmserve.protocol.errors import InvalidRequest, ServingError, Unsupported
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


class _Encoder(ResponseEncoder):
    def error(self, error: ServingError) -> bytes:
        self.response["store"] = False  # A response that fails is not stored.
        return super().error(error)


def _with_type(given: Any) -> Any:
    """Marks an item that has nothing but an id as a reference."""
    is_bare = isinstance(given, dict) and [k for k, v in given.items() if v is not None] == ["id"]
    return given | {"type": "item_reference"} if is_bare else given


_Item = Annotated[InputItem, BeforeValidator(_with_type)]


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
        "top_logprobs": (0,),
        "include": ([], ["reasoning.encrypted_content"]),
        "stream_options": ({}, {"include_obfuscation": False}),
    }

    input: str | Annotated[list[_Item], Field(max_length=MAX_MESSAGES)]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    """If this is unset, the response is stored if the server stores any."""
    truncation: Literal["auto", "disabled"] = "disabled"
    stream: bool = False
    max_output_tokens: Annotated[Integer, Field(ge=1)] | None = None
    temperature: Temperature | None = None
    top_p: Probability | None = None
    text: TextOptions = TextOptions()
    tools: Annotated[list[ResponsesTool], Field(max_length=MAX_TOOLS, default_factory=list)]
    tool_choice: ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    thinking_token_budget: ThinkingBudget = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    metadata: dict[str, Any] = Field(default_factory=dict)
    priority: Priority = 0
    cache_salt: CacheSalt | None = None

    @property
    def items(self) -> list[InputItem]:
        given = self.input
        return [MessageItem(role="user", content=given)] if isinstance(given, str) else given

    @property
    def references(self) -> dict[int, str]:
        """Maps the position of each reference in the input to the id that it names."""
        items = enumerate(() if isinstance(self.input, str) else self.input)
        return {index: item.id for index, item in items if isinstance(item, ItemReference)}

    def with_items(self, stored: Mapping[int, InputItem]) -> Self:
        """Returns a copy whose input has these items at these positions."""
        items = [stored.get(index, item) for index, item in enumerate(self.items)]
        return self.model_copy(update={"input": items})

    def prepare(
        self, model: TextModel, history: Sequence[InputItem] = ()
    ) -> tuple[Job, ResponseEncoder]:
        """The `history` comes before the input, in which every reference must be resolved."""
        functions = list(flattened(self.tools))
        tools = [tool for tool, _ in functions]
        chat = Chat(
            self._messages(history),
            "input",
            tools,
            tool_use(tools, self.tool_choice, parallel=self.parallel_tool_calls),
            self.chat_template_kwargs,
            self.reasoning.effort,
            "reasoning.effort",
            thinking_budget=self.thinking_token_budget,
        )
        options = GenerationOptions(
            self.model_dump(include={"temperature", "top_p"}, exclude_none=True),
            max_tokens=self.max_output_tokens,
            max_tokens_param="max_output_tokens",
            format=self.text.format.read("text.format"),
            priority=self.priority,
            cache_salt=self.cache_salt,
        )
        prepare = prepare_truncated if self.truncation == "auto" else prepare_chat
        job = prepare(model, chat, options)
        call_names = {tool.name: fields for tool, fields in functions}
        return job, _Encoder(self._settings(job.tasks[0].sampling), call_names)

    def _messages(self, history: Sequence[InputItem]) -> list[Message]:
        try:
            given = conversation([*history, *self.items])
        except Unsupported:
            conversation(self.items)  # This error gives the item's position in the request.
            raise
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
            "store": self.store is not False,  # It must be first, to be corrected once encoded.
            "model": self.model,
            "previous_response_id": self.previous_response_id,
            "truncation": self.truncation,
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

"""Reads the body of a request to /v1/messages, and prepares its generation."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field

from llmserve.api.anthropic.encoder import MessageEncoder
from llmserve.api.anthropic.messages import SystemPrompt, Turn, conversation
from llmserve.api.anthropic.thinking import ContextManagement, Thinking
from llmserve.api.anthropic.tools import AnyTool, ClientTool, ToolChoice, ToolSet
from llmserve.api.encoding import Encoder
from llmserve.api.openai.fields import CacheSalt, Effort, Priority, Probability, Temperature
from llmserve.api.openai.formats import to_json_text
from llmserve.api.openai.messages import MAX_MESSAGES
from llmserve.api.openai.tools import MAX_TOOLS
from llmserve.api.parsing import Integer, ModelBody, RequestObject, unsupported
from llmserve.constraints.constraint import OutputFormat
from llmserve.inference.chat import Chat, prepare_chat
from llmserve.inference.job import GenerationOptions, Job
from llmserve.protocol.errors import InvalidRequest, Unsupported
from llmserve.protocol.tasks import SAMPLING_RANGES
from llmserve.routing.text_model import TextModel


def _refuse_state(_: Any) -> Any:
    raise unsupported("this route keeps no state, so send the whole conversation in 'messages'")


# These are declared so that `--ignore-unknown-fields` cannot drop part of a conversation.
_State = Annotated[Any, AfterValidator(_refuse_state)]
_Stops = Annotated[list[Annotated[str, Field(max_length=1024)]], Field(max_length=64)]
_TopK = Annotated[Integer, Field(ge=0, le=SAMPLING_RANGES["top_k"][1])]


class JsonOutputFormat(RequestObject):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")

    def read(self, param: str) -> OutputFormat:
        return OutputFormat("json", to_json_text(self.schema_), param)


class OutputConfig(RequestObject):
    effort: Effort | None = None
    format: JsonOutputFormat | None = None


class MessagesBody(ModelBody):
    # These are bookkeeping, hints about cost or speed, and plans for a refusal, which never comes.
    ignored_fields: ClassVar = frozenset(
        {"billing_policy", "diagnostics", "metadata", "user_profile_id", "workspace_id"}
        | {"betas", "cache_control", "inference_geo", "service_tier", "speed"}
        | {"fallbacks", "fallback_credit_token"}
    )
    no_op_values: ClassVar = {"mcp_servers": ([],), "resumption": ({"type": "disabled"},)}

    messages: Annotated[list[Turn], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: SystemPrompt = Field(default_factory=list)
    stream: bool = False
    max_tokens: Annotated[Integer, Field(ge=0)] | None = None
    stop_sequences: _Stops = Field(default_factory=list)
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: _TopK | None = None
    tools: Annotated[list[ClientTool], Field(max_length=MAX_TOOLS, default_factory=list)]
    tool_choice: ToolChoice = AnyTool(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: JsonOutputFormat | None = None
    """This is the earlier name of `output_config.format`."""
    context_management: ContextManagement = ContextManagement()
    thread: _State = None
    container: _State = None
    compaction: _State = None
    # The remaining fields are vLLM's extensions.
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    priority: Priority = 0
    cache_salt: CacheSalt | None = None

    def prepare(self, model: TextModel) -> tuple[Job, Encoder]:
        job = prepare_chat(model, self.chat(model), self.options())
        omits_thinking = bool(self.thinking and self.thinking.display == "omitted")
        context = model.card.context_length
        return job, MessageEncoder(self.model, self.max_tokens, context, omits_thinking)

    def chat(self, model: TextModel) -> Chat:
        tools = ToolSet(self.tools)
        messages = self.context_management.apply(conversation(self.system, self.messages, tools))
        effort, budget = self._effort_and_budget(model)
        return Chat(
            messages,
            tools=tools.listed,
            use=tools.use(self.tool_choice),
            template_variables=self.chat_template_kwargs,
            effort=effort,
            effort_param="output_config.effort",
            thinking_budget=budget,
            thinking_budget_param="thinking",
            continue_final_message=messages[-1].role == "assistant",
            continue_param=f"messages[{len(self.messages) - 1}]",
        )

    def options(self) -> GenerationOptions:
        return GenerationOptions(
            self.model_dump(include={"temperature", "top_p", "top_k"}, exclude_none=True),
            max_tokens=self.max_tokens,
            max_tokens_is_ceiling=True,
            stops=list(filter(None, self.stop_sequences)),
            format=self._format(),
            priority=self.priority,
            cache_salt=self.cache_salt,
        )

    def _format(self) -> OutputFormat | None:
        current, earlier = self.output_config.format, self.output_format
        if current and earlier:
            message = "'output_config.format' and 'output_format' cannot both be set."
            raise InvalidRequest(message, param="output_format")
        if earlier:
            return earlier.read("output_format")
        return current.read("output_config.format") if current else None

    def _effort_and_budget(self, model: TextModel) -> tuple[str | None, int | None]:
        """As at Anthropic, thinking is off unless it is asked for, and its effort is `high`."""
        reasoners = [template for template in model.templates or () if template.format.reasoning]
        if not reasoners:
            return None, None
        later = (turn.output_config for turn in reversed(self.messages) if turn.role == "system")
        effort = next(filter(None, (config.effort for config in later)), self.output_config.effort)
        thinking = self.thinking
        if thinking and thinking.type == "between_tools":
            raise Unsupported("thinking.type", "use 'adaptive', 'enabled' or 'disabled'")
        if thinking and thinking.type != "disabled":
            return effort or "high", thinking.budget_tokens
        if all(template.can_turn_reasoning_off for template in reasoners):
            return "none", None
        # This model always starts to think, so only a budget of nothing can disable it.
        return effort, 0 if thinking else None

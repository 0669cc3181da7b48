"""/tokenize and /detokenize, in vLLM's shapes."""

from typing import Annotated, Any, ClassVar

from pydantic import Field

from llmserve.api.openai.messages import MAX_MESSAGES, ChatMessage
from llmserve.api.openai.tools import ChatTools, read_chat_tools, tool_use
from llmserve.api.parsing import ModelBody
from llmserve.inference.chat import Chat, encode_chat
from llmserve.inference.job import check_token_ids
from llmserve.protocol.errors import InvalidRequest, Unsupported
from llmserve.routing.text_model import TextModel


class TokenizeBody(ModelBody):
    only_as: ClassVar = {"add_generation_prompt": (True,), "return_token_strs": (False,)}

    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)] | None = (
        None
    )
    tools: ChatTools = Field(default_factory=list)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def reply(self, model: TextModel) -> dict[str, Any]:
        """Exactly the tokens that generation would start from."""
        if self.messages and self.prompt is None:
            tokens = self._of_messages(model, self.messages)
        elif self.prompt is not None and not (
            self.messages or self.tools or self.chat_template_kwargs
        ):
            special = self.add_special_tokens is not False
            tokens = model.vocabulary.encode_raw(self.prompt, add_special_tokens=special)
        else:
            raise InvalidRequest("Give either 'prompt' alone, or 'messages'.", param="prompt")
        return {"count": len(tokens), "max_model_len": model.card.context_length, "tokens": tokens}

    def _of_messages(self, model: TextModel, messages: list[ChatMessage]) -> list[int]:
        if self.add_special_tokens:
            raise Unsupported("add_special_tokens", "for messages, the chat template adds them")
        tools = read_chat_tools(self.tools)
        chat = Chat(
            [message.read() for message in messages],
            tools=tools,
            use=tool_use(tools, "auto", parallel=True),
            template_variables=self.chat_template_kwargs,
        )
        prompt = encode_chat(model, chat)
        if prompt.images:
            raise Unsupported("messages", "only the engine knows how many tokens an image takes")
        return prompt.tokens


class DetokenizeBody(ModelBody):
    tokens: Annotated[list[int], Field(fail_fast=True)]

    def reply(self, model: TextModel) -> dict[str, Any]:
        check_token_ids(model, self.tokens, "tokens")
        return {"prompt": model.vocabulary.decode(self.tokens)}

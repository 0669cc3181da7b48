"""Serves /tokenize, as vLLM defines it."""

import asyncio
from typing import Any, ClassVar

from pydantic import Field

from llmserve.api.handler import RequestHandler
from llmserve.api.openai.messages import ChatMessage, ChatMessages
from llmserve.api.openai.prefill import WithPrefill
from llmserve.api.openai.tools import ChatTools, read_chat_tools, tool_use
from llmserve.api.parsing import ModelBody
from llmserve.inference.chat import Chat, encode_chat
from llmserve.protocol.errors import InvalidRequest, Unsupported
from llmserve.routing.text_model import TextModel


class TokenizeBody(ModelBody, WithPrefill):
    no_op_values: ClassVar = {"return_token_strs": (False,)}

    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: ChatMessages | None = None
    tools: ChatTools = Field(default_factory=list)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def encode(self, model: TextModel) -> list[int]:
        """Returns exactly the tokens that a generation would start from."""
        if self.messages and self.prompt is None:
            return self._encode_messages(model, self.messages)
        if self.prompt is None or self.messages or self.tools or self.chat_template_kwargs:
            raise InvalidRequest("Give either 'prompt' alone, or 'messages'.", param="prompt")
        special = self.add_special_tokens is not False
        return model.vocabulary.encode_raw(self.prompt, add_special_tokens=special)

    def _encode_messages(self, model: TextModel, messages: list[ChatMessage]) -> list[int]:
        if self.add_special_tokens:
            raise Unsupported("add_special_tokens", "for messages, the chat template adds them")
        tools = read_chat_tools(self.tools)
        chat = Chat(
            [message.read() for message in messages],
            tools=tools,
            use=tool_use(tools, "auto", parallel=True),
            template_variables=self.chat_template_kwargs,
        )
        prompt = encode_chat(model, self.with_ending(chat))
        if prompt.images:
            raise Unsupported("messages", "only the engine knows how many tokens an image takes")
        return prompt.tokens


async def tokenize(handler: RequestHandler, body: TokenizeBody, model: TextModel) -> None:
    tokens, context = await asyncio.to_thread(body.encode, model), model.card.context_length
    await handler.send_json({"count": len(tokens), "max_model_len": context, "tokens": tokens})

"""Defines vLLM's two fields that say where a chat's prompt ends."""

from dataclasses import replace

from llmserve.api.parsing import RequestObject
from llmserve.inference.chat import Chat
from llmserve.protocol.errors import InvalidRequest


class WithPrefill(RequestObject):
    add_generation_prompt: bool | None = None
    """By default the prompt starts a new turn, unless `continue_final_message` is set."""
    continue_final_message: bool = False

    def with_ending(self, chat: Chat) -> Chat:
        if self.continue_final_message and self.add_generation_prompt:
            message = "'continue_final_message' and 'add_generation_prompt' cannot both be true."
            raise InvalidRequest(message, param="continue_final_message")
        if self.continue_final_message:
            return replace(chat, continue_final_message=True)
        if self.add_generation_prompt is False:
            return replace(chat, add_generation_prompt=False)
        return chat

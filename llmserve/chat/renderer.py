"""Runs a chat template as transformers does."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import jinja2
from jinja2.sandbox import SandboxedEnvironment
from transformers.utils.chat_template_utils import _compile_jinja_template

# The renderer sets or reads these variables, so with one a request could replace the conversation.
_RESERVED = frozenset(
    {
        *("messages", "conversations", "tools", "custom_tools", "documents", "chat_template"),
        *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
        *("raise_exception", "strftime_now", "namespace", "range", "dict", "loop", "self"),
    }
)

Conversation = list[dict[str, Any]]


class Renderer:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens
        names = {text for _, kind, text in jinja2.Environment().lex(source) if kind == "name"}
        self.variables = {name for name in names - _RESERVED if not name.endswith("_token")}
        """A request may set these."""
        self._template = _compile_jinja_template(source)
        # Some templates append to lists of their own. The sandbox stays, and each rendering gets
        # a fresh copy of the conversation, so nothing that they change outlives it.
        sandbox = self._template.environment
        sandbox.is_safe_attribute = partial(SandboxedEnvironment.is_safe_attribute, sandbox)

    def render(
        self, conversation: Conversation, variables: Mapping[str, Any], *, for_reply: bool = True
    ) -> str:
        """Raises whatever the template does. `for_reply` sets `add_generation_prompt`."""
        context = {"tools": None, "documents": None, **variables, **self._special_tokens}
        return str(
            self._template.render(messages=conversation, add_generation_prompt=for_reply, **context)
        )

    def attempt(
        self, conversation: Conversation, variables: Mapping[str, Any], *, for_reply: bool = True
    ) -> str | None:
        """Returns None if the template refuses the conversation."""
        try:
            return self.render(conversation, copy.deepcopy(variables), for_reply=for_reply)
        except Exception:  # A template is a program, and can raise anything.
            return None

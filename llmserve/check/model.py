"""Calls one of the server's models, in the ways that its entry in /v1/models allows."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from llmserve.check.outcomes import NotApplicable
from llmserve.check.replies import Chunk, Reply, Usage, fold
from llmserve.check.server import ErrorReply, Server

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_ANSWER_TOKENS, _THINKING_TOKENS = 96, 2048
# Half of this holds any conversation that a check sends, even with a token for each byte.
_SUFFICIENT_CONTEXT = 2048


class Markers(Struct):
    starts_with: str
    ends_with: str


class Formats(Struct):
    reasoning: Markers | None = None


class Entry(Struct):
    id: str
    max_model_len: int
    formats: Formats | None
    """This is None if the model has no chat template."""
    capabilities: tuple[str, ...] = ()


class _Embedding(Struct):
    embedding: list[float]


class Embeddings(Struct):
    data: list[_Embedding]
    usage: Usage

    @property
    def vectors(self) -> list[list[float]]:
        return [item.embedding for item in self.data]


class _Classification(Struct):
    probs: list[float]


class Classifications(Struct):
    data: list[_Classification]
    usage: Usage

    @property
    def logits(self) -> list[list[float]]:
        return [item.probs for item in self.data]


@dataclass(frozen=True)
class Model:
    server: Server
    name: str
    context_length: int
    formats: Formats | None
    embeds: bool = False
    classifies: bool = False

    @property
    def reasoning(self) -> Markers | None:
        return self.formats.reasoning if self.formats else None

    @property
    def room_to_answer(self) -> dict[str, Any]:
        """Returns the fields that let the model finish a short answer, after any reasoning."""
        limit = min(
            _THINKING_TOKENS if self.reasoning else _ANSWER_TOKENS, self.context_length // 2
        )
        return {"max_tokens": limit} | ({"reasoning_effort": "low"} if self.reasoning else {})

    def chat(self, messages: list[dict[str, Any]], **fields: Any) -> Reply:
        if not self.formats:
            raise NotApplicable("The model has no chat template.")
        try:
            return self._send(_CHAT, {"messages": messages} | fields)
        except ErrorReply as reply:
            is_short = self.context_length < _SUFFICIENT_CONTEXT
            if is_short and reply.error.code == "context_length_exceeded":
                raise NotApplicable(
                    f"The context has only {self.context_length} tokens."
                ) from reply
            raise

    def complete(self, prompt: str, **fields: Any) -> Reply:
        return self._send(_COMPLETIONS, {"prompt": prompt} | fields)

    def generate(self, prompt: str, **fields: Any) -> Reply:
        """Sends the prompt as a user's message, or as it is if the model has no chat template."""
        path, body = self._request(prompt)
        return self._send(path, body | fields)

    def start(self, prompt: str, **fields: Any) -> AbstractContextManager[Iterator[Chunk]]:
        path, body = self._request(prompt)
        return self.server.stream(path, {"model": self.name} | body | fields)

    def embed(self, texts: list[str], **fields: Any) -> Embeddings:
        body = {"model": self.name, "input": texts} | fields
        return self.server.post("/v1/embeddings", body, Embeddings)

    def classify(self, texts: list[str]) -> Classifications:
        body = {"model": self.name, "input": texts, "use_activation": False}
        return self.server.post("/classify", body, Classifications)

    def run_prompt(self, prompt: str) -> int:
        """Runs a prompt through the engine as cheaply as possible, and returns its token count."""
        if self.classifies:
            return self.classify([prompt]).usage.prompt_tokens
        reply = self.embed([prompt]) if self.embeds else self.generate(prompt, max_tokens=1)
        return reply.usage.prompt_tokens

    def _request(self, prompt: str) -> tuple[str, dict[str, Any]]:
        if self.formats:
            return _CHAT, {"messages": [user(prompt)]}
        return _COMPLETIONS, {"prompt": prompt}

    def _send(self, path: str, fields: dict[str, Any]) -> Reply:
        body = {"model": self.name} | fields
        if not body.get("stream"):
            return fold([self.server.post(path, body, Chunk)])
        with self.server.stream(path, body) as chunks:
            return fold(list(chunks))


def user(content: str) -> dict[str, Any]:
    return {"role": "user", "content": content}

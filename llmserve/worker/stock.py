"""Serves the stock vLLM backend's tensors on llmserve's engines, for plain Triton clients."""

import asyncio
import json
from functools import cached_property
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from llmserve.constraints.compiler import LimitExceeded
from llmserve.constraints.compiler_pool import isolated, with_compiler
from llmserve.constraints.grammar import compile_grammar
from llmserve.logs import log
from llmserve.protocol.card import ModelCard, check_task
from llmserve.protocol.delta import Cancel, Delta, Logprobs
from llmserve.protocol.errors import InvalidRequest, RateLimited
from llmserve.protocol.tasks import SAMPLING_RANGES, Generate, Sampling
from llmserve.tokenization.detokenizer import Detokenizer
from llmserve.tokenization.stops import StopFilter
from llmserve.tokenization.vocabulary import Vocabulary
from llmserve.worker.engines.base import Engine
from llmserve.worker.steps import Send
from llmserve.worker.wire import Kind


class _Inputs(Struct):
    text_input: str
    sampling_parameters: str
    stream: bool = False
    exclude_input_in_output: bool | None = None
    return_finish_reason: bool = False
    return_cumulative_logprob: bool = False
    return_logprobs: bool = False
    return_num_input_tokens: bool = False
    return_num_output_tokens: bool = False


class _Parameters(Sampling, frozen=True, forbid_unknown_fields=True):
    """Holds the fields of vLLM's `SamplingParams` that are honoured, with vLLM's defaults."""

    max_tokens: Annotated[int, Meta(ge=1)] = 16
    n: Annotated[int, Meta(ge=1, le=1)] = 1
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    logit_bias: None = None
    """The stock backend cannot pass this to vLLM either."""
    stop: str | list[str] = ""
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    structured_outputs: str | None = None
    """This is JSON text inside the JSON, as on the stock backend."""
    lora_name: str | None = None


class _StructuredOutputs(Struct, forbid_unknown_fields=True, omit_defaults=True):
    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class _Reply:
    """Turns one request's deltas into its output tensors."""

    def __init__(
        self, inputs: _Inputs, stops: list[str], task: Generate, vocabulary: Vocabulary
    ) -> None:
        self.finish: str | None = None
        self.is_streamed = inputs.stream
        self._inputs = inputs
        self._prompt_tokens = len(task.prompt)
        self._min_tokens_left = task.sampling.min_tokens
        self._vocabulary = vocabulary
        self._detokenizer = Detokenizer(vocabulary)
        self._stops = StopFilter(stops)
        self._cumulative_logprob: float | None = None
        self._text = "" if inputs.stream or inputs.exclude_input_in_output else inputs.text_input
        self._tokens = 0
        self._logprobs: list[dict[int, Any]] = []

    def feed(self, delta: Delta) -> None:
        for position, token in enumerate(delta.tokens):
            self._tokens += 1
            self._min_tokens_left -= 1
            text = self._detokenizer.feed(token)
            self._text += self._stops.feed(text, enabled=self._min_tokens_left < 0)
            if delta.logprobs:
                self._add_logprobs(token, delta.logprobs[position])
            if self._stops.stopped:
                self.finish = "stop"
                return
        if delta.finish:
            self._text += self._stops.flush() + self._detokenizer.flush()
            self.finish = delta.finish

    def take_outputs(self) -> bytes:
        optional = {
            "finish_reason": str(self.finish),  # The literal `None` is part of the contract.
            "cumulative_logprob": self._cumulative_logprob,
            "logprobs": json.dumps(self._logprobs or None),
            "num_input_tokens": self._prompt_tokens,
            "num_output_tokens": self._tokens,
        }
        outputs = {k: v for k, v in optional.items() if getattr(self._inputs, f"return_{k}")}
        outputs["text_output"] = self._text
        self._text, self._tokens, self._logprobs = "", 0, []
        return json.dumps(outputs).encode()

    def _add_logprobs(self, token: int, logprobs: Logprobs) -> None:
        self._cumulative_logprob = (self._cumulative_logprob or 0.0) + logprobs.logprob
        ranks = {other: rank for rank, (other, _) in enumerate(logprobs.top_logprobs, 1)}
        position = {}
        for candidate, logprob in [(token, logprobs.logprob), *logprobs.top_logprobs]:
            text = self._vocabulary.piece(candidate).decode(errors="replace")
            rank = ranks.get(candidate)
            position[candidate] = {"logprob": logprob, "rank": rank, "decoded_token": text}
        self._logprobs.append(position)


class StockCalls:
    def __init__(self, engine: Engine, send: Send) -> None:
        self._engine = engine
        self._send = send
        self._live: dict[int, Cancel] = {}

    def generate(self, handle: int, payload: bytes) -> None:
        self._live[handle] = asyncio.create_task(self._generate(handle, payload)).cancel

    async def _generate(self, handle: int, payload: bytes) -> None:
        try:
            self._live[handle] = self._start(handle, *await self._prepare(payload))
        except (ValueError, InvalidRequest, msgspec.MsgspecError, RecursionError) as error:
            self._end(handle, Kind.ERROR, f"Invalid request: {error}".encode())
        except RateLimited as error:
            self._end(handle, Kind.ERROR, error.message.encode())
        except Exception:  # Nothing awaits this task, so its client would wait for ever.
            log.exception("%s: a request could not be started", self._engine.card.names[0])
            self._end(handle, Kind.ERROR, b"The request could not be started.")

    async def _prepare(self, payload: bytes) -> tuple[Generate, _Reply]:
        """Works off the event loop, which carries every other request's tokens and heartbeats."""
        inputs, given = await asyncio.to_thread(_parse, payload)

        def prepare() -> tuple[Generate, _Reply]:
            task = _build_task(inputs.text_input, given, self._engine.card, self._vocabulary)
            stops = [given.stop] if isinstance(given.stop, str) else given.stop
            return task, _Reply(inputs, list(filter(None, stops)), task, self._vocabulary)

        try:
            return await (with_compiler if given.structured_outputs else asyncio.to_thread)(prepare)
        except LimitExceeded:
            raise ValueError("`structured_outputs` needs too much time or memory") from None

    def _start(self, handle: int, task: Generate, reply: _Reply) -> Cancel:
        def emit(delta: Delta) -> None:
            if delta.failure:
                self._end(handle, Kind.ERROR, delta.failure.message.encode())
                return
            reply.feed(delta)
            if reply.finish:
                self._end(handle, Kind.LAST_STOCK_REPLY, reply.take_outputs())
            elif reply.is_streamed:
                self._send(Kind.STOCK_REPLY, handle, reply.take_outputs())

        return self._engine.start(task, emit)

    def client_left(self, handle: int) -> None:
        if handle in self._live:
            self._end(handle, Kind.ERROR, b"The request was cancelled.")

    def send_heartbeat(self) -> None:
        for handle in self._live:
            self._send(Kind.POLL, handle, b"")

    def _end(self, handle: int, kind: Kind, payload: bytes) -> None:
        self._live.pop(handle)()
        self._send(kind, handle, payload)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._engine.card)


def _parse(payload: bytes) -> tuple[_Inputs, _Parameters]:
    inputs = msgspec.json.decode(payload, type=_Inputs)
    if inputs.stream and inputs.exclude_input_in_output is False:
        raise ValueError("`exclude_input_in_output` cannot be false in a stream")
    # Triton's own request parameters give numbers as strings, so this is not strict.
    return inputs, msgspec.json.decode(inputs.sampling_parameters, type=_Parameters, strict=False)


def _build_task(text: str, given: _Parameters, card: ModelCard, vocabulary: Vocabulary) -> Generate:
    if card.embedding_size:
        raise ValueError(f"this model only {'scores' if card.classifier else 'embeds'} text")
    for name, (low, high) in SAMPLING_RANGES.items():
        if not low <= getattr(given, name) <= high:
            raise ValueError(f"`{name}` must be from {low} to {high}")
    if given.lora_name and given.lora_name not in card.adapters:
        raise ValueError(f"the model has no adapter called {given.lora_name!r}")
    prompt, context = vocabulary.encode_raw(text), card.context_length
    room = context - len(prompt)
    if not prompt or room < 1:
        raise ValueError(f"the prompt has {len(prompt)} tokens; the context is {context}")
    task = Generate(
        prompt,
        min(given.max_tokens, room),
        Sampling(*(getattr(given, name) for name in Sampling.__struct_fields__)),
        _grammar(given.structured_outputs, vocabulary) if given.structured_outputs else None,
        given.logprobs,
        adapter=given.lora_name,
    )
    check_task(task, card)
    if task.grammar and given.stop:
        raise ValueError("`stop` could cut a constrained reply short")
    return task


def _grammar(encoded: str, vocabulary: Vocabulary) -> str:
    match list(msgspec.to_builtins(msgspec.json.decode(encoded, type=_StructuredOutputs)).items()):
        case [("json_object", True)]:
            kind, source = "json", '{"type": "object"}'
        case [(kind, value)] if value not in (False, []):
            source = value if isinstance(value, str) else json.dumps(value)
        case _:
            raise ValueError("`structured_outputs` takes exactly one constraint")
    try:
        return isolated(compile_grammar, kind, source, vocabulary.for_grammars)
    except ValueError as error:
        raise ValueError(f"`structured_outputs` cannot be enforced: {error}") from error

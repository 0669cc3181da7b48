"""Decodes one choice's deltas into events for its reasoning, text and tool calls."""

import secrets
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from msgspec.structs import replace

from llmserve.chat.formats.description import OutputSpec
from llmserve.chat.formats.parser import ReplyParser
from llmserve.constraints.verifier import Verifier
from llmserve.decoding.budget import ThinkingBudget
from llmserve.decoding.events import (
    MIN_LOGPROB,
    CallDelta,
    CallStart,
    Event,
    Finish,
    FinishReason,
    OutputTokens,
    PromptTokens,
    Reasoning,
    Text,
    TokenLogprob,
)
from llmserve.protocol.delta import Delta, Logprobs, TextChunk
from llmserve.protocol.errors import OutputRejected
from llmserve.protocol.tasks import Generate
from llmserve.tokenization.detokenizer import Detokenizer
from llmserve.tokenization.stops import StopFilter
from llmserve.tokenization.vocabulary import Vocabulary


@dataclass(frozen=True)
class DecoderConfig:
    """Holds the decoding settings that all of a job's choices share."""

    vocabulary: Vocabulary
    output: OutputSpec
    stops: Sequence[str] = ()
    echoes: Sequence[str] = ()
    """Holds each choice's prompt if the request set `echo`."""
    prompt_only: bool = False
    """An engine generates at least one token, so for `max_tokens: 0` that token is dropped."""
    max_tool_bytes: int | None = None
    """A reply that may call tools is truncated after this many bytes."""
    top_logprobs: int | None = None
    """If this is set, each token's text has its log probability and this many alternatives."""
    skip_special_tokens: bool = True
    include_stop: bool = False
    reports_tokens: bool = False
    scores_end_token: bool = False
    """Clients that get the token ids pair them with the log probabilities, to the last one."""
    thinking_budget: ThinkingBudget | None = None


class ChoiceDecoder:
    """Appends a choice's events to `events`, and raises `OutputRejected` if verification fails."""

    def __init__(
        self, choice: int, task: Generate, config: DecoderConfig, events: list[Event]
    ) -> None:
        self.prompt_tokens = len(task.prompt)
        self.cached_tokens: int | None = None
        self.tokens = self.reasoning_tokens = 0
        self.reason: FinishReason | None = None
        self.unverified: list[tuple[Verifier, str]] = []
        """These did not pass a quick check. The caller verifies them before it sends the events."""
        self.continuation: Generate | None = None
        """Once the thinking budget is spent, the caller runs this in place of the current task."""
        self._choice, self._task, self._config, self._events = choice, task, config, events
        self._output = output = config.output
        self._parser = ReplyParser(output, self)
        self._detokenizer = Detokenizer(
            config.vocabulary, self._parser.markers, skips_special=config.skip_special_tokens
        )
        self._bytes_left = (output.tools and config.max_tool_bytes) or sys.maxsize
        self._stops = StopFilter(config.stops, include_stop=config.include_stop)
        self._has_fast_path = task.logprobs is None and not (
            config.stops or config.max_tool_bytes or config.reports_tokens or config.thinking_budget
        )
        self._has_started = False
        self._generated: list[int] = []
        self._is_continued = False
        self._text: list[str] = []
        self._calls: list[tuple[str, list[str]]] = []
        self._verified_calls = 0

    def feed(self, delta: Delta) -> None:
        if self.tokens and self._has_fast_path and len(delta.tokens) == 1 and not delta.finish:
            self.tokens += 1  # This is the fast path, which most deltas take.
            text = self._detokenizer.feed(delta.tokens[0])
            if self._parser.is_plain:
                self._emit_text(text)
            else:
                self._parse(text)
            return
        if delta.prefill and not self._is_continued:
            self.prompt_tokens = delta.prefill.tokens
            self.cached_tokens = delta.prefill.cached_tokens
        if not self._has_started:
            self._start(delta.prefill.logprobs if delta.prefill else None)
        if self._config.prompt_only:
            self._finish("length")
            return
        if delta.chunk:
            self._parse_chunk(delta.chunk)
        for position, token in enumerate(delta.tokens):
            if (budget := self._config.thinking_budget) and self._has_spent(budget):
                self._end_reasoning(budget)
                return
            is_end = delta.finish == "stop" and position == len(delta.tokens) - 1
            self._feed_token(token, delta.logprobs[position] if delta.logprobs else None, is_end)
            if self._stops.stopped:
                break
        if self._stops.stopped:
            self._finish("stop")
        elif delta.finish or self._bytes_left < 0:
            self._flush(truncated=delta.finish != "stop")
            self._finish("stop" if delta.finish == "stop" or self._stops.stopped else "length")

    def close(self) -> None:
        """Lets go of the prompt, since the decoder and its parser refer to each other."""
        del self._task, self._config

    def _start(self, logprobs: list[Logprobs] | None) -> None:
        self._has_started = True
        if self._config.reports_tokens:
            prompt = PromptTokens(self._choice, self.prompt_tokens, self._task.prompt, logprobs)
            self._events.append(prompt)
        if self._config.echoes:
            self._echo(None if self._config.top_logprobs is None else logprobs)

    def _has_spent(self, budget: ThinkingBudget) -> bool:
        parser = self._parser
        if not parser.in_reasoning:
            return False
        excess = self.reasoning_tokens - budget.within(self._token_limit(budget))
        # If the model has begun its own closing marker, it may finish that.
        if excess < (len(budget.closing) if parser.is_in_marker else 0):
            return False
        parser.settle()
        return parser.in_reasoning

    def _token_limit(self, budget: ThinkingBudget) -> int:
        """Only the engine knows how much room the prompt's images leave."""
        return min(self._task.max_tokens, budget.context_length - self.prompt_tokens)

    def _end_reasoning(self, budget: ThinkingBudget) -> None:
        task, counted, limit = self._task, self.reasoning_tokens, self._token_limit(budget)
        self._detokenizer.flush()  # The cut may fall inside a character.
        if self.tokens + len(budget.closing) >= limit:
            self._flush(truncated=True)
            self._finish("length")
            return
        for token in budget.closing:
            self._feed_token(token, Logprobs(0, []), is_end=False)
        self._parser.settle()
        self.reasoning_tokens, self._is_continued = counted, True
        min_tokens = max(0, task.sampling.min_tokens - self.tokens)
        self.continuation = replace(
            task,
            prompt=task.prompt + self._generated,
            max_tokens=limit - self.tokens,
            sampling=replace(task.sampling, min_tokens=min_tokens),
            grammar=budget.grammar,
            prompt_logprobs=False,
        )

    def _feed_token(self, token: int, logprobs: Logprobs | None, is_end: bool) -> None:
        config = self._config
        self._count(1, [token])
        if config.thinking_budget:
            self._generated.append(token)
        start = len(self._events)
        # An end token is counted, but its text would break a constraint or a call.
        has_text = not is_end or (config.include_stop and not (self._output.answer or self._calls))
        if has_text:
            self._parse(self._detokenizer.feed(token))
        if logprobs and config.top_logprobs is not None and (has_text or config.scores_end_token):
            self._attach_logprob(self._token_logprob(token, logprobs), start)

    def _count(self, count: int, ids: list[int]) -> None:
        self.tokens += count
        if self._config.reports_tokens:
            self._events.append(OutputTokens(self._choice, self.tokens, ids))

    def _parse_chunk(self, chunk: TextChunk) -> None:
        text = chunk.text
        if self._task.special_tokens:
            text = self._config.vocabulary.strip_special_tokens(text, self._parser.markers)
        # Stops and reasoning need token counts, so the text is spread evenly over its tokens.
        slices = max(1, chunk.tokens) if self._config.stops or self._output.may_reason else 1
        for start, end in pairwise(len(text) * index // slices for index in range(slices + 1)):
            if not self._stops.stopped:
                self._count(chunk.tokens // slices, [])
                self._parse(text[start:end])

    def _parse(self, text: str) -> None:
        parser = self._parser
        was_reasoning = parser.in_reasoning
        parser.feed(text)
        if was_reasoning or parser.in_reasoning:
            self.reasoning_tokens = min(self.reasoning_tokens + 1, self.tokens)
        elif self._config.max_tool_bytes:
            self._bytes_left -= len(text.encode())

    def _flush(self, *, truncated: bool) -> None:
        self._parser.feed(self._detokenizer.flush())
        self._parser.finish(truncated=truncated)
        self._emit_text(self._stops.flush())

    def on_reasoning(self, text: str) -> None:
        if text:
            self._events.append(Reasoning(self._choice, text))

    def on_content(self, text: str) -> None:
        """Applies the stop strings, which do not apply to reasoning or to a call's arguments."""
        if not self._stops.stopped:
            # Clients may run a call as soon as text or reasoning follows it. The parser gets to
            # either only through here, though its text may be empty.
            self._verify_last_call()
            may_stop = self.tokens > self._task.sampling.min_tokens
            self._emit_text(self._stops.feed(text, enabled=may_stop))

    def on_call(self, name: str) -> None:
        if self._stops.stopped:
            return
        self._emit_text(self._stops.flush())
        self._verify_last_call()  # Clients may run a call as soon as the next begins.
        if self._calls and not self._output.parallel_calls:
            message = "The model made more than one tool call."
            raise OutputRejected(message, param="parallel_tool_calls")
        call_id = f"call_{secrets.token_hex(12)}"
        self._events.append(CallStart(self._choice, len(self._calls), call_id, name))
        self._calls.append((name, []))

    def on_arguments(self, text: str) -> None:
        if text and not self._stops.stopped:
            self._events.append(CallDelta(self._choice, len(self._calls) - 1, text))
            self._calls[-1][1].append(text)

    def _emit_text(self, text: str) -> None:
        if text:
            self._events.append(Text(self._choice, text))
            if self._output.answer:
                self._text.append(text)

    def _finish(self, reason: FinishReason) -> None:
        if reason == "stop":
            self._verify()
        self.reason = "tool_calls" if reason == "stop" and self._calls else reason
        self._events.append(Finish(self._choice, self.reason, self._stops.matched))

    def _verify(self) -> None:
        output = self._output
        self._verify_last_call()
        if not self._calls and output.call_required:
            raise OutputRejected("The model made no tool call.", param="tool_choice")
        if not self._calls and output.answer:
            self._check(output.answer.verifier, "".join(self._text))

    def _verify_last_call(self) -> None:
        if self._verified_calls < len(self._calls):
            self._verified_calls = len(self._calls)
            name, arguments = self._calls[-1]
            self._check(self._output.tools[name].verifier, "".join(arguments))

    def _check(self, verifier: Verifier, text: str) -> None:
        if not verifier.passes_quickly(text):
            self.unverified.append((verifier, text))

    def _echo(self, logprobs: list[Logprobs] | None) -> None:
        first, *rest = self._task.prompt
        echoed = Text(self._choice, self._config.echoes[self._choice])
        if logprobs is not None:
            scored = (self._token_logprob(*pair) for pair in zip(rest, logprobs, strict=True))
            vocabulary = self._config.vocabulary
            piece = vocabulary.piece(first)
            is_echoed = first != vocabulary.bos or echoed.text.encode().startswith(piece)
            echoed.logprobs = [TokenLogprob(piece if is_echoed else b"", None, []), *scored]
        self._events.append(echoed)

    def _attach_logprob(self, logprob: TokenLogprob, since: int) -> None:
        """Attaches a log probability to the text that its token produced, or to an empty event."""
        if len(self._events) > since and isinstance(last := self._events[-1], Text):
            last.logprobs = [logprob]
        else:
            self._events.append(Text(self._choice, "", [logprob]))

    def _token_logprob(self, token: int, logprobs: Logprobs) -> TokenLogprob:
        piece = self._config.vocabulary.piece
        others = logprobs.top_logprobs[: self._config.top_logprobs]
        top_logprobs = [(piece(other), max(MIN_LOGPROB, logprob)) for other, logprob in others]
        return TokenLogprob(piece(token), max(MIN_LOGPROB, logprobs.logprob), top_logprobs)

"""One choice's deltas to its events: tokens, then thought or reply, then text or calls."""

import secrets
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from llmserve.chat.output import OutputSpec
from llmserve.chat.reasoning import ThoughtSplitter
from llmserve.decoding.call_parser import CallArguments, CallBegun, CallParser, Content, Piece
from llmserve.decoding.events import (
    CallDelta,
    CallStart,
    Event,
    Finish,
    Reason,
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

# JSON has no -Infinity. This is the floor that OpenAI uses.
_LOWEST_LOGPROB = -9999.0


@dataclass(frozen=True)
class Decoding:
    """How all of a job's choices are read."""

    vocabulary: Vocabulary
    output: OutputSpec
    stops: Sequence[str] = ()
    echoes: Sequence[str] = ()
    """Each choice's prompt, if it is to be repeated."""
    prompt_only: bool = False
    """An engine cannot generate no tokens, so for `max_tokens: 0` its one token is dropped."""
    max_tool_bytes: int | None = None
    """Where a reply that may call tools is cut."""


class ChoiceDecoder:
    """Appends to `events`. Raises `OutputRejected` in place of a finish that would be untrue."""

    def __init__(self, choice: int, task: Generate, how: Decoding, events: list[Event]) -> None:
        self.prompt_tokens = len(task.prompt)
        self.tokens = self.reasoning_tokens = 0
        self.reason: Reason | None = None
        self._choice, self._task, self._how, self._events = choice, task, how, events
        self._output = output = how.output
        self._detokenizer = Detokenizer(how.vocabulary, output.markers)
        self._splitter = ThoughtSplitter(output.thinking) if output.thinking else None
        self._parser = None
        if output.tools:
            self._parser = CallParser(
                output.tool_format, output.tools, after_text=not output.answer
            )
        self._bytes_left = how.max_tool_bytes or sys.maxsize
        self._stops = StopFilter(how.stops)
        self._is_plain = task.logprobs is None and not (
            output.thinking or how.stops or how.max_tool_bytes
        )
        self._echo_due = bool(how.echoes)
        self._text: list[str] = []
        self._calls: list[tuple[str, list[str]]] = []

    def feed(self, delta: Delta) -> None:
        if self.tokens and self._is_plain and len(delta.tokens) == 1 and not delta.finish:
            self.tokens += 1  # Most deltas are like this one, and can skip all of the below.
            text = self._detokenizer.feed(delta.tokens[0])
            if not self._parser:
                self._show(text)
            elif text and self._parser.is_all_arguments(text):
                self._add_arguments(text)
            else:
                self._reply(text)
            return
        if delta.prefill:
            self.prompt_tokens = delta.prefill.tokens
        if self._echo_due:
            self._echo_due = False
            self._echo(delta.prefill.logprobs if delta.prefill else None)
        if self._how.prompt_only:
            self._finish("length")
            return
        if delta.chunk:
            self._read_passage(delta.chunk)
        for position, token in enumerate(delta.tokens):
            self.tokens += 1
            if delta.finish == "stop" and position == len(delta.tokens) - 1:
                break  # The end token is counted, but is no part of the reply.
            count = len(self._events)
            self._read(self._detokenizer.feed(token))
            if delta.logprobs:
                self._attach(self._spell(token, delta.logprobs[position]), since=count)
            if self._stops.stopped:
                break
        if self._stops.stopped:
            self._finish("stop")
        elif delta.finish or self._bytes_left < 0:
            self._flush(cut_short=delta.finish != "stop")
            self._finish("stop" if delta.finish == "stop" or self._stops.stopped else "length")

    def _read_passage(self, chunk: TextChunk) -> None:
        text = chunk.text
        if self._task.special_tokens:
            text = self._how.vocabulary.strip_special_tokens(text, self._output.markers)
        # Where stops or thoughts fall among its tokens matters, and can only be estimated.
        slices = max(1, chunk.tokens) if self._how.stops or self._splitter else 1
        for start, end in pairwise(len(text) * at // slices for at in range(slices + 1)):
            if not self._stops.stopped:
                self.tokens += chunk.tokens // slices
                self._read(text[start:end])

    def _read(self, text: str) -> None:
        if self._splitter:
            was_thinking = self._splitter.is_thinking
            thought, text = self._splitter.feed(text)
            self.reasoning_tokens += was_thinking or self._splitter.is_thinking
            self._think(thought)
        self._reply(text)

    def _flush(self, *, cut_short: bool) -> None:
        self._read(self._detokenizer.flush())
        if self._splitter:
            thought, text = self._splitter.flush()
            self._think(thought)
            self._reply(text)
        if self._parser:
            self._take(self._parser.finish(cut_short=cut_short))
        self._show(self._stops.flush())

    def _think(self, thought: str) -> None:
        if thought:
            self._events.append(Reasoning(self._choice, thought))

    def _reply(self, text: str) -> None:
        if self._parser:
            self._bytes_left -= len(text.encode())
            self._take(self._parser.feed(text))
        else:
            self._say(text)

    def _take(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            match piece:
                case _ if self._stops.stopped:
                    return
                case Content(text):
                    self._say(text)
                case CallBegun(name):
                    self._show(self._stops.flush())
                    self._verify_last_call()  # Clients may run a call as soon as the next begins.
                    if self._calls and not self._output.parallel_calls:
                        raise OutputRejected(
                            "The model made more than one call.", param="parallel_tool_calls"
                        )
                    call_id = f"call_{secrets.token_hex(12)}"
                    self._events.append(CallStart(self._choice, len(self._calls), call_id, name))
                    self._calls.append((name, []))
                case CallArguments(text):
                    self._add_arguments(text)

    def _add_arguments(self, text: str) -> None:
        self._events.append(CallDelta(self._choice, len(self._calls) - 1, text))
        self._calls[-1][1].append(text)

    def _say(self, text: str) -> None:
        """Stop strings apply here: to the text, and not to thoughts or arguments."""
        self._show(self._stops.feed(text, armed=self.tokens > self._task.sampling.min_tokens))

    def _show(self, text: str) -> None:
        if text:
            self._events.append(Text(self._choice, text))
            if self._output.answer:
                self._text.append(text)

    def _finish(self, reason: Reason) -> None:
        if reason == "stop":
            self._verify()
        self.reason = "tool_calls" if reason == "stop" and self._calls else reason
        self._events.append(Finish(self._choice, self.reason))

    def _verify(self) -> None:
        output = self._output
        self._verify_last_call()
        if not self._calls and output.call_required:
            raise OutputRejected("The model made no tool call.", param="tool_choice")
        if not self._calls and output.answer:
            output.answer.verify("".join(self._text))

    def _verify_last_call(self) -> None:
        if self._calls:
            name, arguments = self._calls[-1]
            self._output.tools[name].verify("".join(arguments))

    def _echo(self, logprobs: list[Logprobs] | None) -> None:
        first, *rest = self._task.prompt
        echoed = Text(self._choice, self._how.echoes[self._choice])
        if logprobs is not None:
            spelled = (self._spell(*each) for each in zip(rest, logprobs, strict=True))
            piece = self._how.vocabulary.piece(first)
            is_given = first != self._how.vocabulary.bos or echoed.text.encode().startswith(piece)
            echoed.logprobs = [TokenLogprob(piece if is_given else b"", None, []), *spelled]
        self._events.append(echoed)

    def _attach(self, score: TokenLogprob, since: int) -> None:
        """To the text that its token produced, if there was any."""
        if len(self._events) > since and isinstance(last := self._events[-1], Text):
            last.logprobs = [score]
        else:
            self._events.append(Text(self._choice, "", [score]))

    def _spell(self, token: int, score: Logprobs) -> TokenLogprob:
        piece = self._how.vocabulary.piece
        top_logprobs = [(piece(other), max(_LOWEST_LOGPROB, p)) for other, p in score.top_logprobs]
        return TokenLogprob(piece(token), max(_LOWEST_LOGPROB, score.logprob), top_logprobs)

"""One choice's deltas to its events."""

from collections.abc import Callable, Sequence

from llmserve.generation.delta import Delta, Score
from llmserve.generation.detokenizer import Detokenizer
from llmserve.generation.events import Event, Finish, Reason, Text, TokenScore
from llmserve.generation.vocabulary import Vocabulary

# JSON has no -Infinity. This is the floor that OpenAI uses.
_LOWEST_LOGPROB = -9999.0


class ChoiceDecoder:
    def __init__(
        self,
        choice: int,
        vocabulary: Vocabulary,
        stops: Sequence[str],
        verify: Callable[[str], None] | None,
    ) -> None:
        self.tokens = 0
        self.finished = False
        self._choice = choice
        self._vocabulary = vocabulary
        self._detokenizer = Detokenizer(vocabulary, stops)
        self._verify = verify
        self._text: list[str] = []

    def feed(self, delta: Delta, events: list[Event]) -> None:
        """Append the delta's events. Raises `OutputRejected` in place of a false `stop`."""
        for position, token in enumerate(delta.tokens):
            self.tokens += 1
            if delta.finish == "stop" and position == len(delta.tokens) - 1:
                break  # The end token is counted, but is no part of the reply.
            scores = [self._spell(token, delta.scores[position])] if delta.scores else None
            self._write(self._detokenizer.feed(token), scores, events)
            if self._detokenizer.stopped:
                self._finish("stop", events)
                return
        if delta.finish:
            self._write(self._detokenizer.flush(), None, events)
            self._finish("stop" if delta.finish == "stop" else "length", events)

    def _write(self, text: str, scores: list[TokenScore] | None, events: list[Event]) -> None:
        if text or scores:
            events.append(Text(self._choice, text, scores))
            if self._verify:
                self._text.append(text)

    def _finish(self, reason: Reason, events: list[Event]) -> None:
        self.finished = True
        if self._verify and reason == "stop":
            self._verify("".join(self._text))
        events.append(Finish(self._choice, reason))

    def _spell(self, token: int, score: Score) -> TokenScore:
        piece = self._vocabulary.piece
        likeliest = [(piece(other), max(_LOWEST_LOGPROB, p)) for other, p in score.likeliest]
        return TokenScore(piece(token), max(_LOWEST_LOGPROB, score.logprob), likeliest)

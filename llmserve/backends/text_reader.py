"""Reads a reply that comes as `text_output`, with or without counts and a finish reason."""

import codecs

from llmserve.backends.contract import Values
from llmserve.protocol.delta import GRAMMAR_FAILED, Delta, FinishReason, Prefill, TextChunk, failed
from llmserve.protocol.tasks import Generate
from llmserve.tokenization.vocabulary import Vocabulary

# A backend that decodes everything again may still revise these, at the end of its text.
_UNSETTLED = "\ufffd \t\n"
_RECOUNTED_CHARACTERS = 200
_REASONS: dict[str, FinishReason] = {"stop": "stop", "length": "length"}


class TextReader:
    def __init__(
        self,
        task: Generate,
        vocabulary: Vocabulary,
        *,
        cumulative: bool = False,
        obeys_limit: bool = True,
        stop_words: tuple[str, ...] = (),
    ) -> None:
        """If `cumulative`, each response holds all the text so far. `stop_words` are trimmed."""
        self._limit = task.max_tokens
        self._is_constrained = task.is_constrained
        self._vocabulary = vocabulary
        self._cumulative = cumulative
        self._obeys_limit = obeys_limit
        self._stop_words = stop_words
        self._tokens = 0
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._whole = self._sent = self._uncounted = ""
        self._counted = 0
        self._has_reasons = self._saw_stop_word = False

    def feed(self, outputs: Values) -> Delta:
        content = b"".join(outputs.get("text_output", ()))
        text = content.decode(errors="replace") if self._cumulative else self._utf8.decode(content)
        for word in self._stop_words:
            if text.endswith(word):
                text, self._saw_stop_word = text.removesuffix(word), True
        reason = outputs["finish_reason"][0].decode() if "finish_reason" in outputs else "None"
        self._has_reasons = self._has_reasons or "finish_reason" in outputs
        if reason == "error" and self._is_constrained:  # vLLM ends a request whose matcher fails.
            return failed("invalid", GRAMMAR_FAILED)
        if reason not in ("None", "", *_REASONS):
            return failed("failed", f"The engine ended the request with {reason[:40]!r}.")
        finish = _REASONS.get(reason)

        if self._cumulative:
            if not text.startswith(self._sent):
                return failed("failed", "The engine revised text that had already been sent.")
            self._whole = text
            text = self._advance(text if finish else text.rstrip(_UNSETTLED))
        delta = self._delta(text, outputs.get("num_output_tokens"), finish)
        if "num_input_tokens" in outputs:
            delta.prefill = Prefill(int(outputs["num_input_tokens"][0]))
        return delta

    def end(self) -> Delta:
        if self._has_reasons:
            return failed("failed", "The engine's reply ended without a finish reason.")
        delta = self._delta(self._advance(self._whole) + self._utf8.decode(b"", True), None, None)
        is_cut = self._tokens >= self._limit and not self._saw_stop_word
        delta.finish = delta.finish or ("length" if is_cut else "stop")
        return delta

    def _advance(self, settled: str) -> str:
        new = settled[len(self._sent) :]
        self._sent += new
        return new

    def _delta(self, text: str, counted: list[int] | None, finish: FinishReason | None) -> Delta:
        if counted and self._obeys_limit:
            total = self._counted = self._tokens + int(counted[0])
        elif (total := self._recount(text)) > self._limit:
            if not self._obeys_limit:
                room = max(0, self._limit - self._counted)
                kept = self._vocabulary.truncate(self._uncounted, room)
                text, finish = kept[len(self._uncounted) - len(text) :], "length"
            total = self._limit
        count, self._tokens = total - self._tokens, total
        return Delta([], finish, chunk=TextChunk(text, count))

    def _recount(self, text: str) -> int:
        """Returns the tokens so far. A token can span responses, so the tail is counted again."""

        def count(part: str) -> int:
            return len(self._vocabulary.encode_raw(part, add_special_tokens=False)) if part else 0

        if len(self._uncounted) > _RECOUNTED_CHARACTERS:
            end = max(self._uncounted.rfind(" "), _RECOUNTED_CHARACTERS // 2)
            self._counted += count(self._uncounted[:end])
            self._uncounted = self._uncounted[end:]
        self._uncounted += text
        return self._counted + count(self._uncounted)

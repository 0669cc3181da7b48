"""Wraps a model's tokenizer, and keeps a client's text from being read as control tokens."""

import copy
import json
import re
import secrets
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, Literal, Self

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from llmserve.protocol.card import ModelCard, TextInput
from llmserve.protocol.errors import ContextExceeded, InvalidRequest
from llmserve.tokenization.accelerated import AcceleratedEncoder
from llmserve.tokenization.added_tokens import AddedTokens
from llmserve.tokenization.segments import SegmentTemplate
from llmserve.tokenization.turn_cache import TurnCache

# `escape` puts this inside a control token's text, so that the tokenizer does not match the token.
# The normaliser, which runs later, removes it. It is ASCII, so that a template's `tojson` keeps it.
_ESCAPE = secrets.token_hex(12)
# `protect` puts this inside a control token's text. `escape` then skips the token and removes this.
_PROTECT = secrets.token_hex(12)
_MAX_UNCHECKED_CHARS, _SLICE_CHARS = 2**18, 2**15
_CUT_MARGIN = 100  # Within this many tokens of a cut, a text may be encoded differently.


class Vocabulary:
    def __init__(self, card: ModelCard) -> None:
        self.size = card.vocab_size
        self._context_length = card.context_length
        self._unchecked_chars = max(_MAX_UNCHECKED_CHARS, 4 * card.context_length)
        self.end_tokens = card.end_tokens
        self._tokenizer = Tokenizer.from_str(card.tokenizer.json)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._added = self._tokenizer.get_added_tokens_decoder()
        self.has_tokens_beyond_model = max(self._tokenizer.get_vocab().values()) >= self.size
        """If this is true, even ids from the tokenizer have to be checked."""
        self._accelerated: AcceleratedEncoder | None = None
        self._pieces: dict[int, bytes] = {}

        bos, unknown = map(card.tokenizer.special_tokens.get, ("bos_token", "unk_token"))
        self.bos: int | None = self._tokenizer.token_to_id(bos) if bos else None
        self.unknown: int | None = self._tokenizer.token_to_id(unknown) if unknown else None

        # Some models (DeepSeek, Qwen) mark turns with added tokens that aren't flagged special.
        template = (card.tokenizer.chat_template or "") + (card.tokenizer.tool_use_template or "")
        self._controls = {
            token.content
            for token in self._added.values()
            if len(token.content.strip()) > 1 and (token.special or token.content in template)
        }
        self._control_initial, self._control_start = _control_regexes(self._controls)
        template_text = template + "".join(card.tokenizer.special_tokens.values())
        self._turns = TurnCache(list(self._added.values()), template_text)

    def accelerate(self) -> None:
        """Makes encoding several times faster where it can, for a second and tens of megabytes."""
        self._accelerated = AcceleratedEncoder.equal_to(self._tokenizer, self._tokenizer.to_str())

    def without_escaping(self, tokens: Iterable[int]) -> Self:
        """Returns a copy whose `escape` leaves these tokens as they are."""
        exempt = {self._added[token].content for token in tokens if token in self._added}
        other = copy.copy(self)
        other._control_initial, other._control_start = _control_regexes(self._controls - exempt)
        return other

    def check_length(self, text: str) -> None:
        """Counts a huge text in slices to refuse it: encoding takes about 200 bytes a character."""
        if len(text) <= self._unchecked_chars:
            return
        tokens = 0
        for start in range(0, len(text), _SLICE_CHARS):
            piece = unescape(text[start : start + _SLICE_CHARS])
            tokens += len(_encode(self._tokenizer, piece, add_special_tokens=False))
            if tokens > 1.1 * self._context_length + 100:  # Each cut can add a few tokens.
                raise ContextExceeded(
                    f"This model's maximum context length is {self._context_length} tokens."
                    " However, the text that you sent is longer than that."
                )

    def escape(self, text: str) -> str:
        """Marks `text` so that `encode_rendered` encodes any control token in it as plain text."""
        self.check_length(text)
        if not self._control_initial.search(text):  # Most text passes this much faster test.
            return text
        return self._control_start.sub(rf"\g<1>{_ESCAPE}", text).replace(_PROTECT, "")

    def protect(self, text: str, tokens: Iterable[str]) -> str:
        """Marks these tokens in llmserve's own text, so that `escape` leaves them as tokens."""
        for token in self._controls.intersection(tokens):
            text = text.replace(token, token[0] + _PROTECT + token[1:])
        return text

    def has_control_text(self, value: Any) -> bool:
        return _ESCAPE in repr(self.escape_all(value))

    def escape_all(self, value: Any) -> Any:
        match value:
            case str():
                return self.escape(value)
            case list():
                return [self.escape_all(item) for item in value]
            case dict():
                return {self.escape_all(key): self.escape_all(item) for key, item in value.items()}
        return value

    def encode_rendered(self, text: str) -> list[int]:
        """Encodes a chat template's output, which has its own BOS if the model wants one."""
        return self._turns.encode(text, partial(self._encode_plain, self._tokenizer_for(text)))

    def encode_raw(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Encodes a prompt whose author may have written control tokens, a BOS included."""
        tokens = list(self._encode_plain(self._tokenizer_for(text), [text])[0])
        return self.with_special_tokens(tokens) if add_special_tokens else tokens

    def encode_truncated(
        self, text: str, limit: int, side: Literal["left", "right"], add_special_tokens: bool
    ) -> list[int]:
        """Encodes a raw prompt, and drops tokens at `side`. The added special tokens stay."""
        if (room := limit - add_special_tokens * sum(map(len, self._affixes))) < 1:
            message = f"{limit} tokens leave no room beside the tokenizer's special tokens."
            raise InvalidRequest(message, param="truncate_prompt_tokens")
        size = self._unchecked_chars
        part = text[-size:] if side == "left" else text[:size]
        tokens = self.encode_raw(part, add_special_tokens=False)
        if len(part) < len(text) and len(tokens) < room + _CUT_MARGIN:
            tokens = self.encode_raw(text, add_special_tokens=False)
        tokens = tokens[-room:] if side == "left" else tokens[:room]
        return self.with_special_tokens(tokens) if add_special_tokens else tokens

    def with_special_tokens(self, tokens: list[int]) -> list[int]:
        """Adds what the tokenizer puts around a text, but never a second BOS."""
        before, after = self._affixes
        return (tokens if tokens[:1] == before == [self.bos] else before + tokens) + after

    @cached_property
    def single_template(self) -> SegmentTemplate:
        return SegmentTemplate(self._tokenizer.encode("a A 1"))

    @cached_property
    def pair_template(self) -> SegmentTemplate:
        return SegmentTemplate(self._tokenizer.encode("a A 1", "b B 2"))

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """Encodes texts as a model would write them, with no BOS."""
        return _encode_all(self._tokenizer, texts, add_special_tokens=False)

    def to_text_input(
        self, text: str, backend: TextInput, *, raw: bool = False
    ) -> tuple[str, list[int]]:
        """Returns the text to send to a backend so that it has no second BOS, and the text's ids.

        A `raw` prompt gets the tokenizer's BOS, whether or not the backend adds one.
        """
        self.check_length(text)
        if self.bos is not None and self._adds_bos:
            bos = self._tokenizer.id_to_token(self.bos) or ""
            if backend.adds_special_tokens:
                text = text.removeprefix(bos)
            elif raw:
                text = bos + text.removeprefix(bos)
        return text, _encode(self._tokenizer, text, add_special_tokens=backend.adds_special_tokens)

    def truncate(self, text: str, tokens: int) -> str:
        """Returns the text of the first `tokens` tokens. `text` must have more than that."""
        return text[: self._tokenizer.encode(text, add_special_tokens=False).offsets[tokens][0]]

    def decode(self, tokens: list[int]) -> str:
        """Returns the text of `tokens`, including any special tokens."""
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    @cached_property
    def added_tokens(self) -> list[str]:
        """Lists the added tokens that could be markers, which leaves out runs of whitespace."""
        return [token.content for token in self._added.values() if len(token.content.strip()) > 1]

    def added_tokens_in(self, text: str) -> frozenset[str]:
        return frozenset(token for token in self.added_tokens if token in text)

    def added_token(self, text: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(text)
        return token if token in self._added else None

    def piece(self, token: int) -> bytes:
        """Returns a token's bytes, which need not be whole characters."""
        piece = self._pieces.get(token)
        if piece is None:
            if token in self._added:
                piece = self._added[token].content.encode()
            elif self._tokenizer.id_to_token(token) is None:
                piece = b""  # Models pad their output layer past the end of the tokenizer.
            else:
                piece = self.llguidance_tokenizer.decode_bytes([token])
            self._pieces[token] = piece
        return piece

    @cached_property
    def skipped_tokens(self) -> frozenset[int]:
        """Returns the special tokens and end tokens, which are left out of a reply's text."""
        special = {token for token, added in self._added.items() if added.special}
        return frozenset(special.union(self.end_tokens))

    def special_token_ids(self, markers: Iterable[str]) -> set[int]:
        return set(self.skipped_tokens.intersection(map(self.added_token, markers)))

    def strip_special_tokens(self, text: str, markers: Collection[str]) -> str:
        """Removes special tokens other than `markers` from text in which each arrives whole."""
        return self._skipped_pattern.sub(lambda found: found[0] * (found[0] in markers), text)

    @cached_property
    def _skipped_pattern(self) -> re.Pattern[str]:
        texts = (self.piece(token).decode(errors="replace") for token in self.skipped_tokens)
        longest_first = sorted(filter(None, texts), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @cached_property
    def llguidance_tokenizer(self) -> LLTokenizer:
        size = max(self.size, self._tokenizer.get_vocab_size())
        # As in vLLM, llguidance knows one end token. A grammar has to offer the others itself.
        end = self.end_tokens[0] if self.end_tokens else None
        return LLTokenizer(self._tokenizer.to_str(), n_vocab=size, eos_token=end)

    @cached_property
    def for_grammars(self) -> AddedTokens:
        whole = self.llguidance_tokenizer
        added = tuple((token.content, id_) for id_, token in self._added.items())
        special = frozenset(filter(whole.is_special_token, self._added))
        return AddedTokens(whole.vocab_size, tuple(self.end_tokens), added, special)

    def _encode_plain(self, tokenizer: Tokenizer, texts: list[str]) -> Sequence[Sequence[int]]:
        accelerated = self._accelerated if tokenizer is self._tokenizer else None
        encoded = accelerated.encode(texts) if accelerated else None
        return encoded or _encode_all(tokenizer, texts, add_special_tokens=False)

    def _tokenizer_for(self, text: str) -> Tokenizer:
        self.check_length(text)
        return self._unescaping_tokenizer if _ESCAPE in text else self._tokenizer

    @cached_property
    def _affixes(self) -> tuple[list[int], list[int]]:
        """Holds the special tokens that the tokenizer puts before a text, and after it."""
        encoding = self._tokenizer.encode("a A 1")
        own = [at for at, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]

    @cached_property
    def _adds_bos(self) -> bool:
        return _encode(self._tokenizer, "", add_special_tokens=True)[:1] == [self.bos]

    @cached_property
    def _unescaping_tokenizer(self) -> Tokenizer:
        definition = json.loads(self._tokenizer.to_str())
        steps = [{"type": "Replace", "pattern": {"String": _ESCAPE}, "content": ""}]
        if definition["normalizer"]:
            steps.append(definition["normalizer"])
        definition["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in definition["added_tokens"]:
            if token["content"] in self._controls:
                token["normalized"] = False  # Otherwise it would match once it is unescaped.
        return Tokenizer.from_str(json.dumps(definition))


def _control_regexes(controls: Collection[str]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Returns patterns for a character that may start a control token, and for one that does."""
    # Lookaheads consume nothing, so overlapping control tokens are all found. Most characters fail
    # the first lookahead and skip the second, which can have thousands of alternatives.
    first = "".join({re.escape(control[0]) for control in controls})
    whole = "|".join(map(re.escape, controls))
    pattern = f"(?=[{first}])(?={whole})(.)" if controls else "((?!))"
    return re.compile(f"[{first}]" if first else "(?!)"), re.compile(pattern, re.DOTALL)


def unescape(text: str) -> str:
    return text.replace(_ESCAPE, "")


def _encode(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool) -> list[int]:
    return _encode_all(tokenizer, [text], add_special_tokens=add_special_tokens)[0]


def _encode_all(
    tokenizer: Tokenizer, texts: list[str], *, add_special_tokens: bool
) -> list[list[int]]:
    # Unlike `encode`, the batch call releases the GIL and tracks no offsets.
    encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
    return [encoding.ids for encoding in encodings]

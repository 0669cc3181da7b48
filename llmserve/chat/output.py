"""The shape of a whole reply: thinking, then text, an answer or tool calls. And its grammar."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from llmserve.chat.reasoning import Thinking
from llmserve.chat.tools import HERMES, ToolFormat
from llmserve.constraints.constraint import Constraint
from llmserve.constraints.grammar import literal, regex_rule
from llmserve.tokenization.vocabulary import Vocabulary

_ANYTHING = "(?s:.*)"
_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] |.')
# Llama 3 may write this before a call.
_LLAMA_CALL_TAG = "<|python_tag|>"


@dataclass(frozen=True)
class OutputSpec:
    thinking: Thinking | None = None
    answer: Constraint | None = None
    """Without one, the text is free."""
    tools: Mapping[str, Constraint] = field(default_factory=dict)
    """The arguments of each tool that may be called."""
    tool_format: ToolFormat = HERMES
    call_required: bool = False
    parallel_calls: bool = True
    must_think: bool = False
    """The request asked for thinking, so a constraint may not rule it out."""

    @property
    def is_constrained(self) -> bool:
        return bool(self.answer or self.tools)

    @property
    def markers(self) -> tuple[str, ...]:
        thinking = (self.thinking.start, self.thinking.end) if self.thinking else ()
        return (*thinking, *(self.tool_format.markers if self.tools else ()))


def grammar_for(output: OutputSpec, vocabulary: Vocabulary) -> str | None:
    return _GrammarWriter(output, vocabulary).write() if output.is_constrained else None


class _GrammarWriter:
    """llguidance's lexer is greedy and never backtracks, which explains most of what follows."""

    def __init__(self, output: OutputSpec, vocabulary: Vocabulary) -> None:
        self._output = output
        self._vocabulary = vocabulary
        self._rules: dict[str, str] = {}

    def write(self) -> str:
        output = self._output
        replies = [self._calls()] if output.tools else []
        if not output.call_required:
            replies.append(
                self._rule("answer", output.answer.rule) if output.answer else self._text()
            )
        # A matcher knows one end token, and models such as Gemma end a turn with another.
        ends = " | ".join(f"<[{token}]>" for token in self._vocabulary.end_tokens[1:])
        start = f"{self._thinking()} ({' | '.join(replies)})" + (f" ({ends})?" if ends else "")
        return "".join(
            f"{name}: {rule}\n" for name, rule in {"start": start, **self._rules}.items()
        )

    def _thinking(self) -> str:
        if not (thinking := self._output.thinking):
            return ""
        thought = self._text_up_to("THOUGHT", thinking.end, self._free(thinking.end)) + r" /\n\n?/?"
        return thought if thinking.begun else f"({self._marker(thinking.start)} {thought})?"

    def _text(self) -> str:
        """Free text, which must not pass for thinking or for a call, and which calls may follow."""
        form, thinking = self._output.tool_format, self._output.thinking
        openers = [re.escape(thinking.start), r"\n"] if thinking else []
        if form.trigger:
            text = self._free(form.trigger, not_starting=openers)
            before_calls = self._text_up_to("TEXT", form.trigger, text)
            return f"TEXT? | {before_calls} after_trigger"
        # A call that is spaced in some other way goes unconstrained, but is parsed and verified.
        openers += [
            _spaces_optional(form.opening + name + form.middle) for name in self._output.tools
        ]
        return self._rule("TEXT", self._free(not_starting=openers)) + "?"

    def _calls(self) -> str:
        output, form = self._output, self._output.tool_format
        for index, arguments in enumerate(output.tools.values()):
            self._rule(f"arguments_{index}", arguments.rule)

        def call(before_name: str, spell: Callable[[str], str]) -> str:
            heads = (spell(before_name + name + form.middle) for name in output.tools)
            return "(" + " | ".join(f"{head} arguments_{i}" for i, head in enumerate(heads)) + ")"

        more = call(form.between, self._fixed) + "*" if output.parallel_calls else ""
        rest = f"{more} {self._fixed(form.closing)}"
        if form.trigger:
            first = call(form.opening.removeprefix(form.trigger), self._fixed)
            return f"{self._marker(form.trigger)} {self._rule('after_trigger', f'{first} {rest}')}"
        first = call(form.opening, _as_json_lexemes if output.answer else self._fixed)
        python_tag = self._control(_LLAMA_CALL_TAG)
        return f"{python_tag}? {first} {rest}" if python_tag else f"{first} {rest}"

    def _fixed(self, text: str) -> str:
        """The format's own text, in which spaces are optional."""
        markers = self._output.tool_format.markers
        parts = re.split(f"({'|'.join(map(re.escape, markers))})", text) if markers else [text]
        return " ".join(
            self._marker(part) if part in markers else regex_rule(_spaces_optional(part))
            for part in parts
            if part
        )

    def _marker(self, text: str) -> str:
        """As its token or spelled out: a prompt of our own making shows it spelled out."""
        control = self._control(text)
        return f"({control} | {literal(text)})" if control else literal(text)

    def _control(self, text: str) -> str | None:
        """The token for `text`, if it is one that llguidance does not let text match."""
        token = self._vocabulary.added_token(text)
        is_control = token is not None and self._vocabulary.llguidance_tokenizer.is_special_token(
            token
        )
        return f"<[{token}]>" if is_control else None

    def _text_up_to(self, name: str, marker: str, text: str) -> str:
        self._rule(name, text)
        spelled = self._rule(f"{name}_AND_MARKER", f"{name}? {literal(marker)}")
        control = self._control(marker)
        return f"({name}? {control} | {spelled})" if control else spelled

    @staticmethod
    def _free(without: str | None = None, not_starting: Sequence[str] = ()) -> str:
        banned = [*not_starting, *([_ANYTHING + re.escape(without)] if without else [])]
        return " & ~".join(["/(?s:.+)/", *(regex_rule(start + _ANYTHING) for start in banned)])

    def _rule(self, name: str, rule: str) -> str:
        self._rules[name] = rule
        return name


def _spaces_optional(text: str) -> str:
    """A pattern for `text`, with or without each of its spaces."""
    return re.escape(text).replace("\\\n", r"\n").replace("\\ ", " ?")


def _as_json_lexemes(text: str) -> str:
    """Cut as a JSON answer is, so that neither commits the lexer before the two differ."""
    lexemes = _JSON_LEXEME.findall(text)
    return " ".join(
        regex_rule(_spaces_optional(each)) if " " in each else literal(each) for each in lexemes
    )

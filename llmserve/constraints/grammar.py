"""Grammars in llguidance's Lark dialect, which both engines enforce as written."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import LLMatcher, LLParserLimits, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from llmserve.tokenization.vocabulary import Vocabulary

# At most one space, after a comma or a colon. A model that may write any whitespace can write it
# for ever, and llguidance 1.7 lets a bounded `whitespace_pattern` repeat.
_BOUNDED_WHITESPACE = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
}

_GRAMMAR_QUOTE = re.compile(
    r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \| .*|\n[ |]*\^.*"
)
_LONGEST_FAULT = 600


def json_rule(schema: Mapping[str, Any], *, one_of_as_any_of: bool = False) -> str:
    """The right-hand side of a rule that matches JSON conforming to `schema`."""
    options = _BOUNDED_WHITESPACE | {"coerce_one_of": one_of_as_any_of}
    return "%json " + json.dumps({**schema, "x-guidance": options})


def regex_rule(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def choice_grammar(choices: Sequence[str]) -> str:
    # As one terminal: a rule can have only 2,000 alternatives.
    return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, choices))}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def as_lark(grammar: str) -> str:
    """A user's grammar, given in Lark or GBNF. Raises `ValueError` if it is neither."""
    try:
        return any_to_lark(grammar)
    except Exception as error:  # The converter raises plain `Exception` too.
        raise ValueError(f"the grammar is neither Lark nor GBNF: {error}") from error


def grammar_error(grammar: str, vocabulary: Vocabulary) -> str | None:
    """Why `grammar` cannot be enforced, if it cannot."""
    matcher = matcher_for(grammar, vocabulary)
    matcher.compute_bitmask()  # Some faults show only when decoding starts.
    if not matcher.is_error():
        return None
    # llguidance quotes the grammar around a fault, and that is ours rather than the client's.
    return " ".join(_GRAMMAR_QUOTE.sub("", matcher.get_error()).split())[:_LONGEST_FAULT]


def matches(grammar: str, text: str, vocabulary: Vocabulary) -> bool:
    matcher = matcher_for(grammar, vocabulary)
    tokens = vocabulary.llguidance_tokenizer.greedy_tokenize(text)
    return matcher.consume_tokens(tokens) and matcher.is_accepting()


def matcher_for(grammar: str, vocabulary: Vocabulary) -> LLMatcher:
    limits = LLParserLimits(verbose_errors=False)
    lark = LLMatcher.grammar_from_lark(grammar)
    return LLMatcher(vocabulary.llguidance_tokenizer, lark, log_level=0, limits=limits)

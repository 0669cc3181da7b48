"""Builds and checks grammars in llguidance's Lark dialect, which the engines enforce as written."""

import json
import re
from collections.abc import Mapping
from typing import Any

import msgspec
from llguidance import LLMatcher, LLParserLimits, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from llmserve.tokenization.added_tokens import AddedTokens
from llmserve.tokenization.vocabulary import Vocabulary

Tokens = Vocabulary | AddedTokens

# Where a grammar allows only one next byte, llguidance looks ahead for more such bytes, with no
# limit. Some small grammars have an endless run of them. Its last options win, so this goes last.
NO_FORCING = '\n%llguidance {"no_forcing": true}\n'

# JSON may have one space after a comma or a colon. A model that may write any whitespace can write
# it for ever, and llguidance 1.7 lets a bounded `whitespace_pattern` repeat.
_BOUNDED_WHITESPACE = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
}

_GRAMMAR_QUOTE = re.compile(
    r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \| .*|\n[ |]*\^.*"
)
_MAX_ERROR_LENGTH = 600


def json_rule(schema: Mapping[str, Any], *, one_of_as_any_of: bool = False) -> str:
    """Returns the right-hand side of a rule that matches JSON conforming to `schema`."""
    options = _BOUNDED_WHITESPACE | {"coerce_one_of": one_of_as_any_of}
    return "%json " + json.dumps({**schema, "x-guidance": options})


def regex_rule(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def compile_grammar(kind: str, source: str, vocabulary: Tokens) -> str:
    """Returns a constraint as a whole grammar, or raises `ValueError` if it cannot be enforced.

    `kind` and `source` are those of a `Guide`, except that a grammar may also be given in Lark.
    """
    if kind == "json":
        grammar = f"start: {json_rule(msgspec.json.decode(source, type=dict))}"
    elif kind == "regex":
        grammar = f"start: {regex_rule(source)}"
    elif kind == "choice":
        # The choices form one terminal, because a rule can have only 2,000 alternatives.
        grammar = f"start: CHOICE\nCHOICE: {' | '.join(map(literal, json.loads(source)))}"
    elif kind == "lark":
        grammar = source
    else:
        try:
            grammar = any_to_lark(source)
        except Exception as error:  # The converter raises plain `Exception` too.
            raise ValueError(f"the grammar is neither Lark nor GBNF: {error}") from error
    grammar += NO_FORCING
    if reason := grammar_error(grammar, vocabulary):
        raise ValueError(reason)
    return grammar


def grammar_error(grammar: str, vocabulary: Tokens) -> str | None:
    """Returns the reason why `grammar` cannot be enforced, or None if it can be."""
    matcher = matcher_for(grammar + NO_FORCING, vocabulary)
    matcher.compute_bitmask()  # Some errors show only when decoding starts.
    if not matcher.is_error():
        return None
    # llguidance quotes the grammar around an error, but the client did not write that text.
    return " ".join(_GRAMMAR_QUOTE.sub("", matcher.get_error()).split())[:_MAX_ERROR_LENGTH]


def matches(grammar: str, text: str, vocabulary: Tokens) -> bool:
    matcher = matcher_for(grammar, vocabulary)
    tokens = vocabulary.llguidance_tokenizer.greedy_tokenize(text)
    return matcher.consume_tokens(tokens) and matcher.is_accepting()


def matcher_for(grammar: str, vocabulary: Tokens) -> LLMatcher:
    limits = LLParserLimits(verbose_errors=False)
    lark = LLMatcher.grammar_from_lark(grammar)
    return LLMatcher(vocabulary.llguidance_tokenizer, lark, log_level=0, limits=limits)

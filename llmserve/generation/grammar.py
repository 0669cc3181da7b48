"""Grammars in llguidance's Lark dialect, which both engines enforce as written."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from llmserve.generation.vocabulary import Vocabulary

# At most one space, after a comma or a colon. A model that may write any whitespace can write it
# for ever, and llguidance 1.7 lets a bounded `whitespace_pattern` repeat.
_BOUNDED_WHITESPACE = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
}


def json_rule(schema: Mapping[str, Any]) -> str:
    """The right-hand side of a rule that matches JSON conforming to `schema`."""
    return "%json " + json.dumps({**schema, "x-guidance": _BOUNDED_WHITESPACE})


def regex_rule(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def choice_rule(choices: Sequence[str]) -> str:
    return " | ".join(map(literal, choices))


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def as_lark(grammar: str) -> str:
    """A user's grammar, given in Lark or GBNF. Raises `ValueError` if it is neither."""
    try:
        return any_to_lark(grammar)
    except Exception as error:  # The converter raises plain `Exception` too.
        raise ValueError(f"the grammar is neither Lark nor GBNF: {error}") from error


def fault_in(grammar: str, vocabulary: Vocabulary) -> str | None:
    """Why `grammar` cannot be enforced, if it cannot."""
    is_error, messages = LLMatcher.validate_grammar_with_warnings(
        LLMatcher.grammar_from_lark(grammar), vocabulary.for_grammars
    )
    return messages[0] if is_error else None

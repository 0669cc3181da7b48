"""As much of a schema as a grammar can enforce, and the name of what is left to verification."""

import copy
from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher

from llmserve.constraints.grammar import grammar_error, json_rule
from llmserve.constraints.schema import CheckedSchema
from llmserve.constraints.subschemas import Path, Schema, json_path, walk
from llmserve.protocol.errors import InvalidRequest
from llmserve.tokenization.vocabulary import Vocabulary

# No context-free grammar can express these, or llguidance has none for them.
_BEYOND_GRAMMARS = (
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("not", "if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas"),
    *("propertyNames", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
)
# These assert nothing, but llguidance refuses them or takes orders from them.
_ANNOTATIONS = (
    *("contentEncoding", "contentMediaType", "contentSchema", "deprecated", "x-guidance"),
    *("$dynamicAnchor", "$recursiveAnchor", "$vocabulary"),
)
# To an earlier draft these are unknown words, which assert nothing.
_SINCE_2019 = (
    *("dependentRequired", "dependentSchemas", "minContains", "maxContains"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
# Enforceable only in some forms or combinations. Given up in this order, until the rest compiles.
_FRAGILE = (
    ("oneOf",),
    ("minProperties", "maxProperties"),
    ("patternProperties",),
    ("multipleOf",),
    ("maxLength", "maxItems"),
    ("pattern", "format", "minLength", "minItems"),
    ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)

# The formats that JSON Schema defines. Any other, such as `int32`, is only an annotation.
_KNOWN_FORMATS = (
    *("date", "date-time", "time", "duration", "email", "idn-email", "hostname", "idn-hostname"),
    *("ipv4", "ipv6", "uri", "uri-reference", "iri", "iri-reference", "uri-template", "uuid"),
    *("json-pointer", "relative-json-pointer", "regex"),
)

_Unwanted = Callable[[str, Any], bool]


def schema_rule(
    checked: CheckedSchema, vocabulary: Vocabulary, *, strict: bool
) -> tuple[str, Schema]:
    """A rule that accepts at least what the schema does, and the wider schema that it enforces.

    If `strict`, it accepts exactly that, or this raises.
    """
    schema = copy.deepcopy(checked.schema)
    _remove(schema, _asserts_nothing)
    if "draft-0" in schema["$schema"]:
        _remove(schema, _is_one_of(_SINCE_2019))
    given_up = _remove(schema, _is_beyond_grammars)
    rule = json_rule(schema)
    fault = grammar_error(f"start: {rule}", vocabulary)
    for keywords in _FRAGILE:
        if not fault or fault.startswith("Unsatisfiable"):
            break
        if removed := _remove(schema, _is_one_of(keywords)):
            given_up = removed  # The last to go is the one that was in the way.
            rule = json_rule(schema, one_of_as_any_of=True)
            fault = grammar_error(f"start: {rule}", vocabulary)
    if fault:
        message = f"The schema in '{checked.param}' cannot be used: {fault}"
        raise InvalidRequest(message, param=checked.param)
    if strict and given_up:
        raise not_strict(checked.param, given_up[0])
    return rule, schema


def _is_one_of(keywords: tuple[str, ...]) -> _Unwanted:
    return lambda keyword, _: keyword in keywords


def _asserts_nothing(keyword: str, value: Any) -> bool:
    return (
        keyword in _ANNOTATIONS
        or (keyword, value) in (("uniqueItems", False), ("propertyNames", {"type": "string"}))
        or (keyword == "format" and value not in _KNOWN_FORMATS)
    )


def _is_beyond_grammars(keyword: str, value: Any) -> bool:
    if keyword in ("pattern", "format"):  # Such as a look-ahead, or `json-pointer`.
        grammar = LLMatcher.grammar_from_lark(
            f"start: {json_rule({'type': 'string', keyword: value})}"
        )
        return LLMatcher.validate_grammar_with_warnings(grammar)[0]
    return keyword in _BEYOND_GRAMMARS


def _remove(schema: Schema, unwanted: _Unwanted) -> list[Path]:
    """Widen the schema in place, and return where."""
    removed = []
    for path, node in walk(schema):
        for keyword in [keyword for keyword, value in node.items() if unwanted(keyword, value)]:
            removed.append((*path, keyword))
            if keyword != "oneOf":  # That stays, as references may lead through it.
                del node[keyword]
            if keyword == "patternProperties":
                node.pop("additionalProperties", None)  # It would now apply to those names too.
    return removed


def not_strict(param: str, path: Path) -> InvalidRequest:
    return InvalidRequest(
        f"In '{param}', '{path[-1]}' at {json_path(path[:-1])} cannot be enforced during"
        " decoding. Remove it, or set 'strict' to false to have it checked afterwards.",
        param=param,
    )

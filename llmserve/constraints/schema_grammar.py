"""Compiles as much of a JSON Schema as a grammar can enforce. Verification checks the rest."""

import copy
from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher

from llmserve.constraints.grammar import grammar_error, json_rule
from llmserve.constraints.schema import CheckedSchema
from llmserve.constraints.subschemas import Path, Schema, json_path, walk
from llmserve.protocol.errors import InvalidRequest
from llmserve.tokenization.vocabulary import Vocabulary

# No context-free grammar can express these keywords, or llguidance does not support them.
_UNSUPPORTED = (
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("not", "if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas"),
    *("propertyNames", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
)
# These keywords assert nothing, but llguidance refuses them or reads them as options.
_ANNOTATIONS = (
    *("contentEncoding", "contentMediaType", "contentSchema", "deprecated", "x-guidance"),
    *("$dynamicAnchor", "$recursiveAnchor", "$vocabulary"),
)
# Drafts before 2019-09 do not know these keywords, so there they assert nothing.
_SINCE_2019 = (
    *("dependentRequired", "dependentSchemas", "minContains", "maxContains"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
# llguidance enforces these only in some forms. They are removed in order until the rest compiles.
_PARTLY_SUPPORTED = (
    ("oneOf",),
    ("minProperties", "maxProperties"),
    ("patternProperties",),
    ("multipleOf",),
    ("maxLength", "maxItems"),
    ("pattern", "format", "minLength", "minItems"),
    ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)

# JSON Schema defines these formats. Any other, such as `int32`, is only an annotation.
_KNOWN_FORMATS = (
    *("date", "date-time", "time", "duration", "email", "idn-email", "hostname", "idn-hostname"),
    *("ipv4", "ipv6", "uri", "uri-reference", "iri", "iri-reference", "uri-template", "uuid"),
    *("json-pointer", "relative-json-pointer", "regex"),
)

_Predicate = Callable[[str, Any], bool]


def schema_rule(
    checked: CheckedSchema, vocabulary: Vocabulary, *, strict: bool
) -> tuple[str, Schema]:
    """Returns a rule that accepts at least what the schema does, and the schema that it enforces.

    If `strict` is set, raises `InvalidRequest` unless the rule enforces the whole schema.
    """
    schema = copy.deepcopy(checked.schema)
    _remove(schema, _asserts_nothing)
    if "draft-0" in schema["$schema"]:
        _remove(schema, _is_one_of(_SINCE_2019))
    unenforced = _remove(schema, _is_unsupported)
    rule = json_rule(schema)
    error = grammar_error(f"start: {rule}", vocabulary)
    for keywords in _PARTLY_SUPPORTED:
        if not error or error.startswith("Unsatisfiable"):
            break
        if removed := _remove(schema, _is_one_of(keywords)):
            unenforced = removed  # The last keywords removed are the ones that did not compile.
            rule = json_rule(schema, one_of_as_any_of=True)
            error = grammar_error(f"start: {rule}", vocabulary)
    if error:
        message = f"The schema in '{checked.param}' cannot be used: {error}"
        raise InvalidRequest(message, param=checked.param)
    if strict and unenforced:
        raise strict_error(checked.param, unenforced[0])
    return rule, schema


def _is_one_of(keywords: tuple[str, ...]) -> _Predicate:
    return lambda keyword, _: keyword in keywords


def _asserts_nothing(keyword: str, value: Any) -> bool:
    return (
        keyword in _ANNOTATIONS
        or (keyword, value) in (("uniqueItems", False), ("propertyNames", {"type": "string"}))
        or (keyword == "format" and value not in _KNOWN_FORMATS)
    )


def _is_unsupported(keyword: str, value: Any) -> bool:
    if keyword in ("pattern", "format"):  # llguidance has no look-ahead or `json-pointer`.
        grammar = LLMatcher.grammar_from_lark(
            f"start: {json_rule({'type': 'string', keyword: value})}"
        )
        return LLMatcher.validate_grammar_with_warnings(grammar)[0]
    return keyword in _UNSUPPORTED


def _remove(schema: Schema, matches: _Predicate) -> list[Path]:
    """Removes matching keywords from the schema in place, and returns their paths."""
    removed = []
    for path, node in walk(schema):
        for keyword in [keyword for keyword, value in node.items() if matches(keyword, value)]:
            removed.append((*path, keyword))
            if keyword != "oneOf":  # `oneOf` stays, as references may lead through it.
                del node[keyword]
            if keyword == "patternProperties":
                node.pop("additionalProperties", None)  # It would apply to the patterns' names too.
    return removed


def strict_error(param: str, path: Path) -> InvalidRequest:
    return InvalidRequest(
        f"In '{param}', '{path[-1]}' at {json_path(path[:-1])} cannot be enforced during"
        " decoding. Remove it, or set 'strict' to false to have it checked afterwards.",
        param=param,
    )

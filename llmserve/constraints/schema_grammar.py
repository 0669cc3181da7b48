"""Compiles as much of a JSON Schema as a grammar can enforce. Verification checks the rest."""

import copy
from collections.abc import Callable
from typing import Any

from llmserve.constraints.grammar import Tokens
from llmserve.constraints.look_around import without_look_around
from llmserve.constraints.relaxing import compiles_alone, relax
from llmserve.constraints.schema import CheckedSchema, is_valid_schema
from llmserve.constraints.subschemas import Path, Schema, json_path, walk
from llmserve.protocol.errors import InvalidRequest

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
# Generated schemas give the limits of a machine type as bounds. From these sizes up, llguidance
# fails, rounds the bound, or builds a rule for each item.
_VAST = {
    **dict.fromkeys(("maximum", "exclusiveMaximum", "minimum", "exclusiveMinimum"), 2**63 - 512),
    **dict.fromkeys(("maxItems", "maxProperties"), 2**15 - 1),
    "maxLength": 2**31 - 1,
}
_INT64_MAX = 2**63 - 1

# JSON Schema defines these formats. Any other, such as `int32`, is only an annotation.
_KNOWN_FORMATS = (
    *("date", "date-time", "time", "duration", "email", "idn-email", "hostname", "idn-hostname"),
    *("ipv4", "ipv6", "uri", "uri-reference", "iri", "iri-reference", "uri-template", "uuid"),
    *("json-pointer", "relative-json-pointer", "regex"),
)

_Predicate = Callable[[str, Any], bool]


def schema_rule(checked: CheckedSchema, vocabulary: Tokens, *, strict: bool) -> tuple[str, Schema]:
    """Returns a rule that accepts at least what the schema does, and the schema that it enforces.

    If `strict` is set, raises `InvalidRequest` unless the rule enforces every keyword. Even then,
    a vast bound and the look-around of a pattern are left to verification.
    """
    schema = copy.deepcopy(checked.schema)
    _remove(schema, _asserts_nothing)
    if "draft-0" in schema["$schema"]:
        _remove(schema, _is_one_of(_SINCE_2019))
    if "2020-12" not in schema["$schema"]:
        _remove(schema, _is_invalid_tuple)
    for _, node in walk(schema):
        _remove_vast_bounds(node)
        _widen_pattern(node)
    unenforced = _remove(schema, _is_unsupported)
    relaxed = relax(schema, vocabulary)
    if relaxed.error:
        message = f"The schema in '{checked.param}' cannot be used: {relaxed.error}"
        raise InvalidRequest(message, param=checked.param)
    if strict and (unenforced := relaxed.removed or unenforced):
        raise strict_error(checked.param, unenforced[0])
    return relaxed.rule, relaxed.schema


def _remove_vast_bounds(node: Schema) -> None:
    for keyword in node.keys() & _VAST.keys():
        if not isinstance(bound := node[keyword], int | float):
            continue  # What an older draft does not take for a schema has not been validated.
        # llguidance holds an integer to this one exactly.
        is_exact = (keyword, bound, node.get("type")) == ("maximum", _INT64_MAX, "integer")
        size = -bound if keyword.endswith("inimum") else bound
        if size >= _VAST[keyword] and not is_exact:
            del node[keyword]
            if isinstance(node.get(flag := f"exclusive{keyword.title()}"), bool):
                del node[flag]  # In draft 4 an exclusive bound is a flag.


def _widen_pattern(node: Schema) -> None:
    """Keeps what is left of a pattern without its look-around, unless nothing is."""
    if isinstance(pattern := node.get("pattern"), str):
        wider = without_look_around(pattern)
        if wider != pattern and wider.strip("^$") and _is_unsupported("pattern", pattern):
            node["pattern"] = wider


def _is_one_of(keywords: tuple[str, ...]) -> _Predicate:
    return lambda keyword, _: keyword in keywords


def _is_invalid_tuple(keyword: str, value: Any) -> bool:
    """Older drafts let `prefixItems` hold anything, but llguidance reads it in every draft."""
    return keyword == "prefixItems" and not is_valid_schema({keyword: value})


def _asserts_nothing(keyword: str, value: Any) -> bool:
    return (
        keyword in _ANNOTATIONS
        or (keyword, value) in (("uniqueItems", False), ("propertyNames", {"type": "string"}))
        or (keyword == "format" and value not in _KNOWN_FORMATS)
    )


def _is_unsupported(keyword: str, value: Any) -> bool:
    if keyword in ("pattern", "format"):  # llguidance has no look-ahead or `json-pointer`.
        return not compiles_alone("string", keyword, value)
    if keyword == "minItems":
        return isinstance(value, int | float) and value >= _VAST["maxItems"]
    return keyword in _UNSUPPORTED


def _remove(schema: Schema, matches: _Predicate) -> list[Path]:
    """Removes matching keywords from the schema in place, and returns their paths."""
    removed = []
    for path, node in walk(schema):
        for keyword in [keyword for keyword, value in node.items() if matches(keyword, value)]:
            removed.append((*path, keyword))
            del node[keyword]
    return removed


def strict_error(param: str, path: Path) -> InvalidRequest:
    return InvalidRequest(
        f"In '{param}', '{path[-1]}' at {json_path(path[:-1])} cannot be enforced during"
        " decoding. Remove it, or set 'strict' to false to have it checked afterwards.",
        param=param,
    )

"""Finds the few keywords that keep a schema from compiling, so that all the others are enforced."""

import copy
import json
from collections import deque
from collections.abc import Iterable
from typing import Any

from llguidance import LLMatcher

from llmserve.constraints.grammar import Tokens, grammar_error, json_rule
from llmserve.constraints.subschemas import Path, Schema, walk

# llguidance enforces these only in some forms. The likeliest to be at fault come first.
_PARTLY_SUPPORTED = (
    ("oneOf",),
    ("minProperties", "maxProperties"),
    ("patternProperties",),
    ("multipleOf",),
    ("maxLength", "maxItems"),
    ("pattern", "format", "minLength", "minItems"),
    ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)
# Each attempt to restore keywords compiles the whole schema, so a large one gets fewer attempts.
_MAX_ATTEMPTS = 40
_MAX_CHARACTERS_COMPILED = 10**6


def compiles_alone(kind: Any, keyword: str, value: Any) -> bool:
    """Returns whether llguidance takes this keyword on a value of the JSON type `kind`."""
    schema = {keyword: value} | ({"type": kind} if kind else {})
    grammar = LLMatcher.grammar_from_lark(f"start: {json_rule(schema)}")
    return not LLMatcher.validate_grammar_with_warnings(grammar)[0]


class Relaxation:
    """Compiles a schema without the keywords at the paths in `removed`."""

    def __init__(self, schema: Schema, vocabulary: Tokens, removed: Iterable[Path] = ()) -> None:
        self.removed = list(removed)
        self.schema = copy.deepcopy(schema) if self.removed else schema
        for path, node in [(path, _at(self.schema, path[:-1])) for path in self.removed]:
            if path[-1] != "oneOf":  # `oneOf` stays, as references may lead through it.
                del node[str(path[-1])]
            if path[-1] == "patternProperties":
                node.pop("additionalProperties", None)  # It would apply to the patterns' names too.
        as_any_of = any(path[-1] == "oneOf" for path in self.removed)
        self.rule = json_rule(self.schema, one_of_as_any_of=as_any_of)
        self.error = grammar_error(f"start: {self.rule}", vocabulary)

    @property
    def is_final(self) -> bool:
        return not self.error or self.error.startswith("Unsatisfiable")


def relax(schema: Schema, vocabulary: Tokens) -> Relaxation:
    """Returns the least relaxed schema found to compile, or one whose `error` says why none did."""
    best = Relaxation(schema, vocabulary)
    if best.is_final:
        return best
    awkward, *groups = _suspects(schema)
    tried: list[list[Path]] = []
    for group in filter(None, [awkward, *groups]):
        best = Relaxation(schema, vocabulary, [*group, *best.removed])
        tried += [] if group is awkward else [group]
        if best.is_final:
            break
    # Whole groups went, so they are put back, in halves if need be, while the schema compiles.
    pending = deque(tried[:-1] + (_halves(tried[-1]) if tried else []))
    for _ in range(min(_MAX_ATTEMPTS, _MAX_CHARACTERS_COMPILED // len(best.rule))):
        if best.error or not pending:
            break
        restored = set(group := pending.popleft())
        attempt = Relaxation(schema, vocabulary, (p for p in best.removed if p not in restored))
        if attempt.error:
            pending += _halves(group)
        else:
            best = attempt
    return best


def _suspects(schema: Schema) -> list[list[Path]]:
    """Returns the paths of the keywords that fail even alone, and then those of each group."""
    awkward: list[Path] = []
    groups: list[list[Path]] = [[] for _ in _PARTLY_SUPPORTED]
    by_keyword = {k: g for g, ks in zip(groups, _PARTLY_SUPPORTED, strict=True) for k in ks}
    verdicts: dict[str, bool] = {}
    for path, node in walk(schema):
        for keyword in (keyword for keyword in node if keyword in by_keyword):
            value, is_awkward = node[keyword], False
            if isinstance(value, int | float) and not isinstance(value, bool):
                alone = node.get("type"), keyword, value
                if (key := json.dumps(alone)) not in verdicts:
                    verdicts[key] = compiles_alone(*alone)
                is_awkward = not verdicts[key]
            (awkward if is_awkward else by_keyword[keyword]).append((*path, keyword))
    return [awkward, *groups]


def _halves(group: list[Path]) -> list[list[Path]]:
    # One option relaxes every `oneOf`, which changes nothing where the branches exclude each other.
    if len(group) == 1 or group[0][-1] == "oneOf":
        return []
    return [group[: len(group) // 2], group[len(group) // 2 :]]


def _at(schema: Any, path: Path) -> Schema:
    for step in path:
        schema = schema[step]
    node: Schema = schema
    return node

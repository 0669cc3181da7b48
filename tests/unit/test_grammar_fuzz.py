"""Walks small random grammars and schemas as an engine would, under limits on time and memory."""

import json
import random

import pytest

from llmserve.chat.formats.description import OutputSpec
from llmserve.chat.formats.grammar import grammar_for
from llmserve.constraints.compiler import Compiler
from llmserve.constraints.constraint import OutputFormat, compile_constraint
from llmserve.constraints.grammar import matcher_for
from llmserve.protocol.errors import InvalidRequest
from llmserve.tokenization.vocabulary import Vocabulary
from tests.unit.toys import toy_card

CASES = 400
REPEATS = ["", "", "", "+", "*", "?", "{2}", "{1,3}", "{200}"]


def regex(choose, depth=2):
    def atom():
        return (
            f"({regex(choose, depth - 1)})"
            if depth and choose([0, 0, 1])
            else choose(["a", "b", "ab", "[ab]", "."])
        )

    return "|".join(
        "".join(atom() + choose(REPEATS) for _ in range(choose([1, 2])))
        for _ in range(choose([1, 1, 2]))
    )


def lark(choose):
    def body():
        symbols = ["A", "B", "x", "y", '"a"', '"ab"', '""']
        sequences = (
            " ".join(choose(symbols) + choose(REPEATS[:7]) for _ in range(choose([1, 2, 3])))
            for _ in range(choose([1, 2]))
        )
        return " | ".join(sequences)

    rules = "".join(f"{name}: {body()}\n" for name in ("start", "x", "y"))
    return f"{rules}A: /{regex(choose, 1)}/\nB: /{regex(choose, 0)}/"


def schema(choose, depth=2):
    def inner():
        return schema(choose, depth - 1) if depth else choose([{"const": 1}, {"$ref": "#"}, {}])

    return choose(
        [
            lambda: {
                "type": "string",
                "pattern": f"^{regex(choose)}$",
                "minLength": choose([0, 10**4]),
            },
            lambda: {"type": "array", "items": inner(), "minItems": choose([0, 1, 1000])},
            lambda: {"type": "object", "properties": {"a": inner()}, "required": ["a"]},
            lambda: {choose(["anyOf", "allOf", "oneOf"]): [inner(), inner()]},
            lambda: {"type": "number", "multipleOf": choose([0.001, 7]), "maximum": 10**15},
        ]
    )()


def walk(kind, source, seed):
    """Runs in the compiler's process. Returns whether the constraint was accepted."""
    vocabulary, choose = Vocabulary(toy_card()), random.Random(seed).choice
    try:
        answer = compile_constraint(OutputFormat(kind, source, "p"), vocabulary.for_grammars)
    except InvalidRequest:
        return False
    matcher = matcher_for(grammar_for(OutputSpec(answer=answer), vocabulary), vocabulary)
    for _ in range(40):
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
        if not allowed or matcher.is_stopped() or not matcher.consume_token(choose(allowed)):
            break
    return True


@pytest.mark.parametrize(
    ("kind", "generate"),
    [("regex", regex), ("grammar", lark), ("json", lambda choose: json.dumps(schema(choose)))],
    ids=["regex", "grammar", "json"],
)
def test_whatever_is_accepted_can_be_run_within_the_limits(kind, generate):
    compiler, accepted = Compiler(2**31), 0
    try:
        for seed in range(CASES):
            source, compiler.seconds_left = generate(random.Random(seed).choice), 10
            print(source)
            accepted += compiler.call(walk, kind, source, seed)
    finally:
        compiler.close()
    assert accepted > CASES / 3

"""Rewrites a custom tool's Lark grammar so that it can stand inside a reply's grammar.

llguidance's lexer is greedy and never backtracks. In a JSON string, a line such as `/.*/` would
take the backslash of the `\\n` that ends it, and in raw text it would take the closing tag. So a
grammar becomes a single terminal unless it is recursive.
"""

import graphlib
import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from llmserve.constraints.escaping import BYTES, escaped_regex
from llmserve.constraints.grammar import literal, matcher_for

_STRING = r'"(?:\\.|[^"\\])*+"'
_TOKEN = re.compile(
    rf"""(?P<skipped>(?:\#|//)[^\n]*|[ \t\r]+|%llguidance\s*\{{\s*\}})
    | {_STRING}(?:\s*\.\.\s*{_STRING}|i)? | /(?:\\.|[^/\\])++/[imslux]*
    | ~\s*\d+(?:\s*\.\.\s*\d+)? | \{{[\d, ]*\}}
    | (?<![^\s])[!?]+(?=[_a-z][\w-]*\s*[:\[]) | -> | %?[A-Za-z_](?:\w|-(?!>))* | [][()|*+?:.,\n]
    | (?P<unsupported>\S{{1,20}})""",
    re.VERBOSE | re.DOTALL,
)
_NAME = re.compile(r"[A-Za-z_][\w-]*")
_RULE_NAME = re.compile(r"_?[a-z][\w-]*")
_RUN_OF_SPACE = re.compile(r"/(\[(?: |\\[fnrst])+\]|\\[nst]|\(\\r\?\\n\))([*+])/")

_DECIMAL, _EXPONENT = r"([0-9]+\.[0-9]*|\.[0-9]+)", "[eE][+-]?[0-9]+"
_FLOAT = f"({_DECIMAL}({_EXPONENT})?|[0-9]+{_EXPONENT})"
_NUMBERS = {"INT": "[0-9]+", "FLOAT": _FLOAT, "NUMBER": f"([0-9]+|{_FLOAT})"}
COMMON = {
    **_NUMBERS,
    **{f"SIGNED_{name}": f"[+-]?{pattern}" for name, pattern in _NUMBERS.items()},
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "DECIMAL": _DECIMAL,
    "_EXP": _EXPONENT,
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": r"\/\/.*",
    "SQL_COMMENT": "--.*",
    "C_COMMENT": r"\/\*([^*]|\*+[^*\/])*\*+\/",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
}
"""These are the terminals that `%import common` offers."""


class Terminal(NamedTuple):
    raw: str
    escaped: str
    """This matches the same texts as they are written inside a JSON string."""


@dataclass(frozen=True)
class InputGrammar:
    """Its names hold a hash of its source, so they clash with no other tool's."""

    start: str
    terminals: dict[str, Terminal]
    rules: dict[str, str]
    """Without any, `start` is a terminal."""
    lexemes: tuple[str, ...]
    """The rules refer to these terminals, and no other terminal does."""

    @classmethod
    def of(cls, lark: str) -> "InputGrammar":
        """Takes a grammar that llguidance has compiled, and raises `ValueError` on extensions."""
        return _Rewriter(lark).grammar()

    def may_start_with(self, pattern: str) -> bool:
        """Returns whether a lexeme may start with `pattern`."""
        return self._has_lexeme(f"{pattern} /(?s:.*)/")

    def may_run_into(self, pattern: str) -> bool:
        """Returns whether a lexeme may go on with `pattern` where one could have ended."""
        return self._has_lexeme(f"(LEXEME & /(?s:.+)/) {pattern} /(?s:.*)/")

    def _has_lexeme(self, terminal: str) -> bool:
        lines = [
            'start: "n" | FOUND',
            f'FOUND: "y" (LEXEME & ({terminal}))',
            f"LEXEME: {' | '.join(self.lexemes)}",
            *(f"{name}: {each.raw}" for name, each in self.terminals.items()),
        ]
        matcher = matcher_for("\n".join(lines), BYTES)
        (yes,) = BYTES.llguidance_tokenizer.greedy_tokenize("y")
        return bool(matcher.compute_logit_bias()[yes]) or matcher.is_error()


class _Rewriter:
    def __init__(self, lark: str) -> None:
        self._prefix = f"INPUT_{hashlib.sha256(lark.encode()).hexdigest()[:16].upper()}"
        self._bodies: dict[str, list[str]] = {}
        self._ignored: list[list[str]] = []
        for first, *rest in _statements(lark):
            if first == "%ignore":
                self._ignored.append(rest)
            elif first == "%import":
                self._import(rest)
            elif first.startswith("%") or rest[0] != ":" or ":" in rest[1:]:
                raise ValueError(f"it cannot use {first + rest[0]!r}")
            else:
                self._bodies[first] = _without_aliases(rest[1:])
        self._names: dict[str, str] = {}
        self._terminals: dict[str, Terminal] = {}
        self._lexemes: dict[str, None] = {}

    def grammar(self) -> InputGrammar:
        rules = self._reachable_rules()
        try:
            graphlib.TopologicalSorter(rules).prepare()
        except graphlib.CycleError:
            self._is_recursive = True
        else:
            self._is_recursive = False
        ignored = " | ".join(map(self._lexeme, self._ignored))
        self._skip = f" ({ignored})*" if ignored else ""
        bodies = {
            self._rule_name(name): " ".join(map(self._in_rule, self._bodies[name]))
            for name in rules
        }
        if not self._is_recursive:
            self._terminals |= {name: Terminal(body, body) for name, body in bodies.items()}
            bodies = {}
        return InputGrammar(self._rule_name("start"), self._terminals, bodies, (*self._lexemes,))

    def _import(self, tokens: list[str]) -> None:
        _, *names = filter(_NAME.fullmatch, tokens)
        for name, local in [names] if "->" in tokens else zip(names, names, strict=True):
            if name not in COMMON:
                raise ValueError(f"it cannot import {name!r}")
            self._bodies[local] = [f"/{COMMON[name]}/"]

    def _reachable_rules(self) -> dict[str, list[str]]:
        rules: dict[str, list[str]] = {}
        pending = ["start"]
        while pending:
            if (name := pending.pop()) not in rules:
                rules[name] = list(filter(_RULE_NAME.fullmatch, self._bodies[name]))
                pending += rules[name]
        return rules

    def _name(self, key: str) -> str:
        return self._names.setdefault(key, f"{self._prefix}_{len(self._names)}")

    def _rule_name(self, name: str) -> str:
        return self._name(name).lower() if self._is_recursive else self._name(name)

    def _in_rule(self, token: str) -> str:
        if _RULE_NAME.fullmatch(token):
            return self._rule_name(token)
        if token == '""' or not _is_terminal(token):
            return token
        lexeme = self._lexeme([token])
        return f"({lexeme}{self._skip})" if self._skip or lexeme[-1] in "*+" else lexeme

    def _lexeme(self, tokens: list[str]) -> str:
        while len(tokens) == 1 and tokens[0] in self._bodies:
            tokens = self._bodies[tokens[0]]
        repeats = ""
        # Read a character at a time, whitespace cannot run into an escape or a closing tag.
        if self._is_recursive and (run := _RUN_OF_SPACE.fullmatch(" ".join(tokens))):
            tokens, repeats = [f"/{run[1]}/"], run[2]
        body = " ".join(map(self._in_terminal, tokens))
        name = self._name(f"({body})")
        self._terminals[name], self._lexemes[name] = Terminal(f"({body})", f"({body})"), None
        return name + repeats

    def _in_terminal(self, token: str) -> str:
        if not _is_terminal(token):
            return token
        if (name := self._name(token)) not in self._terminals:
            if token in self._bodies:
                body = " ".join(map(self._in_terminal, self._bodies[token]))
                self._terminals[name] = Terminal(body, body)
            else:
                self._terminals[name] = Terminal(token, _escaped(token))
        return name


def _statements(lark: str) -> Iterator[list[str]]:
    """Yields the tokens of each definition or directive. A line that starts with `|` continues."""
    statement: list[str] = []
    is_new_line = False
    for found in _TOKEN.finditer(lark):
        token = found[0]
        if found["unsupported"]:
            raise ValueError(f"it cannot use {token!r}")
        if found["skipped"] or token == "\n":
            is_new_line |= token == "\n"
            continue
        if is_new_line and statement and token != "|":
            yield statement
            statement = []
        is_new_line = False
        if statement or token[0] not in "!?":  # These prefixes only shape Lark's parse trees.
            statement.append(token)
    if statement:
        yield statement


def _without_aliases(tokens: list[str]) -> list[str]:
    return [t for t, before in zip(tokens, ["", *tokens], strict=False) if "->" not in (t, before)]


def _is_terminal(token: str) -> bool:
    return token[0] in '"/' or bool(_NAME.fullmatch(token))


def _escaped(token: str) -> str:
    """Rewrites a regular expression, a string or a range of characters."""
    if token[0] == "/":
        pattern, _, flags = token[1:].rpartition("/")
        return f"/{escaped_regex(f'(?{flags}){pattern}' if flags else pattern)}/"
    first, *last = (_text_of(string) for string in re.findall(_STRING, token))
    if last:
        return f"/{escaped_regex(f'[{_by_code(first)}-{_by_code(last[0])}]')}/"
    if token.endswith("i"):
        return f"/{escaped_regex(f'(?i){_by_code(first)}')}/"
    return literal(literal(first)[1:-1]).replace("\x7f", r"\u007f")


def _text_of(string: str) -> str:
    as_json = re.sub(r"\\.", lambda escape: r"\u00" if escape[0] == r"\x" else escape[0], string)
    text: str = json.loads(as_json)
    return text


def _by_code(text: str) -> str:
    return "".join(rf"\x{{{ord(character):x}}}" for character in text)

"""Rewrites a custom tool's Lark grammar so that it can stand inside a reply's grammar."""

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
    | ! | -> | %ignore | %import | [A-Za-z_](?:\w|-(?!>))* | [][()|*+?:.,\n]
    | (?P<unsupported>\S{{1,20}}|.)""",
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
    rules: dict[str, str]
    terminals: dict[str, Terminal]
    lexemes: tuple[str, ...]
    """The rules refer to these terminals, and no other terminal does."""
    is_recursive: bool

    @classmethod
    def of(cls, lark: str) -> "InputGrammar":
        """Takes a grammar that llguidance has compiled, and raises `ValueError` on extensions."""
        return _Rewriter(lark).grammar()

    @property
    def rules_as_terminals(self) -> dict[str, str]:
        """Unless the grammar is recursive, these make `start`, in capitals, a single terminal."""
        return {name.upper(): body.upper() for name, body in self.rules.items()}

    def lexeme_may_start_with(self, terminal: str) -> bool:
        return self._may_match(f"LEXEME & ({terminal} /(?s:.*)/)")

    def lexeme_may_run_into(self, terminal: str) -> bool:
        """Returns whether a lexeme may go on with `terminal` where one could have ended."""
        return self._may_match(f"LEXEME & ((LEXEME & /(?s:.+)/) {terminal} /(?s:.*)/)")

    def input_may_run_into(self, terminal: str) -> bool:
        """Returns whether a whole input may go on with `terminal`. It must not be recursive."""
        whole = self.start.upper()
        return self._may_match(f"{whole} & ({whole} {terminal} /(?s:.*)/)")

    def _may_match(self, terminal: str) -> bool:
        """Returns false only if llguidance proves that no text matches."""
        bodies = {name: each.raw for name, each in self.terminals.items()}
        bodies |= self.rules_as_terminals
        bodies |= {"start": '"n" | FOUND', "FOUND": f'"y" ({terminal})'}
        bodies["LEXEME"] = " | ".join(self.lexemes) or '""'
        lark = "\n".join(f"{name}: {body}" for name, body in bodies.items())
        matcher = matcher_for(lark, BYTES)
        (yes,) = BYTES.llguidance_tokenizer.greedy_tokenize("y")
        return bool(matcher.compute_logit_bias()[yes]) or matcher.is_error()


def with_trailing_ignored(lark: str) -> str:
    """Lets a grammar's text end with what it ignores, as Lark does and `InputGrammar` does too.

    llguidance allows that only where another lexeme may follow, so this adds one that never does.
    """
    if "%ignore" not in lark:
        return lark
    inner = f"start_{_digest(lark)}"
    renamed = _TOKEN.sub(lambda found: inner if found[0] == "start" else found[0], lark)
    return f"{renamed}\nstart: {inner} /[^\\s\\S]/?"


def _digest(lark: str) -> str:
    return hashlib.sha256(lark.encode()).hexdigest()[:16]


class _Rewriter:
    def __init__(self, lark: str) -> None:
        self._prefix = f"INPUT_{_digest(lark).upper()}"
        self._bodies: dict[str, list[str]] = {}
        ignored: list[list[str]] = []
        for first, *rest in _statements(lark):
            if first == "%ignore":
                ignored.append(rest)
            elif first == "%import":
                self._import(rest)
            elif rest[0] != ":" or ":" in rest[1:]:
                raise ValueError(f"{first!r} is not a plain rule or terminal of Lark")
            else:
                self._bodies[first] = _without_aliases(rest[1:])
        self._rules = self._reachable_rules()
        self._names: dict[str, str] = {}
        self._terminals: dict[str, Terminal] = {}
        self._lexemes: dict[str, None] = {}
        # The lexemes are repeated as a whole, so each one's own `+` would only add ambiguity.
        skipped = " | ".join(self._lexeme(tokens).rstrip("*+") for tokens in ignored)
        self._skip = f" ({skipped})*" if ignored else ""

    def grammar(self) -> InputGrammar:
        bodies = {
            self._name(name).lower(): " ".join(map(self._in_rule, self._bodies[name]))
            for name in self._rules
        }
        start, lexemes = self._name("start").lower(), tuple(self._lexemes)
        return InputGrammar(start, bodies, self._terminals, lexemes, _has_cycle(self._rules))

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

    def _in_rule(self, token: str) -> str:
        if _RULE_NAME.fullmatch(token):
            return self._name(token).lower()
        if token == '""' or not _is_terminal(token):
            return token
        lexeme = self._lexeme([token])
        return f"({lexeme}{self._skip})" if self._skip or lexeme[-1] in "*+" else lexeme

    def _lexeme(self, tokens: list[str]) -> str:
        while len(tokens) == 1 and tokens[0] in self._bodies:
            tokens = self._bodies[tokens[0]]
        repeats = ""
        # Read a character at a time, whitespace cannot run into an escape or a closing tag.
        if run := _RUN_OF_SPACE.fullmatch(" ".join(tokens)):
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
            raise ValueError(f"a custom tool's grammar cannot use {token!r}")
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


def _has_cycle(rules: dict[str, list[str]]) -> bool:
    try:
        graphlib.TopologicalSorter(rules).prepare()
    except graphlib.CycleError:
        return True
    return False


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

"""Writes the grammar of a call's arguments, for a custom tool whose input has a grammar.

llguidance's lexer is greedy and never backtracks. In a JSON string, a line such as `/.*/` would
take the backslash of the `\\n` that ends it, and in raw text it might take the closing tag. Inside
one terminal there is no such problem, but only a grammar that is not recursive can become one.
"""

from llmserve.chat.formats.description import Parameters
from llmserve.chat.formats.lark import Lark
from llmserve.chat.formats.parameter_grammar import string_endings
from llmserve.chat.formats.patterns import padding_of
from llmserve.constraints.custom_input import INPUT
from llmserve.constraints.escaping import ESCAPED_CHARACTER
from llmserve.constraints.grammar import literal, regex_rule
from llmserve.constraints.input_grammar import InputGrammar
from llmserve.protocol.errors import Unsupported


def custom_arguments(
    lark: Lark, parameters: Parameters | None, grammar: InputGrammar, param: str
) -> str:
    """Matches all that follows a call's name, up to the end of its arguments."""
    if not parameters:
        opening, closing = regex_rule(rf'\{{"{INPUT}": ?"'), literal('"}')
        return lark.rule(f"{opening} {_escaped(lark, grammar, param)} {closing}")
    forms = [form for form in parameters.values if form.holds != "others"]
    if parameters.escapes:
        forms = [form for form in forms if form.then_end.startswith('"')]
    if not forms:
        raise Unsupported(param, "this model does not write its strings in double quotes")
    closers, lengths = string_endings(lark, forms[0], INPUT)
    closer = closers[1]
    opening = f"{lark.fixed(parameters.before_key)} {literal(INPUT)} {lark.fixed(forms[0].before)}"
    if parameters.escapes:
        return lark.rule(f"{opening} {_escaped(lark, grammar, param)} {lark.fixed(closer)}")
    text = lark.text(pattern[:length] for pattern, length in zip(closers, lengths, strict=True))
    return lark.rule(f"{opening} {_raw(lark, grammar, param, text, closer, lengths[1])}")


def _escaped(lark: Lark, grammar: InputGrammar, param: str) -> str:
    lark.include({name: terminal.escaped for name, terminal in grammar.terminals.items()})
    if not grammar.is_recursive:
        lark.include(grammar.rules_as_terminals)
        return grammar.start.upper()
    escape = f"/{ESCAPED_CHARACTER}/"
    if grammar.lexeme_may_run_into(escape) and grammar.lexeme_may_start_with(escape):
        raise _runs_on(param, "a quote, a backslash or a control character")
    lark.include(grammar.rules)
    return grammar.start


def _raw(lark: Lark, grammar: InputGrammar, param: str, text: str, closer: str, length: int) -> str:
    """Matches an input that is also `text`, and then its closer."""
    bodies = {name: terminal.raw for name, terminal in grammar.terminals.items()}
    # The parser drops the closer's padding, so it cannot be allowed to count as part of the input.
    padding = padding_of(closer)[0]
    tag, length = closer.removeprefix(padding), length - len(padding)
    # Rules are preferred, because `&` on a large terminal can use up the lexer's budget.
    if _leaves_closer(grammar, padding, tag):
        bodies |= {name: f"{bodies[name]} & {text}" for name in grammar.lexemes}
        lark.include(bodies | grammar.rules)
        closed = lark.until(lark.lexeme(literal("")), tag, length)
        return f"{grammar.start} {literal(padding)} {closed}"
    if grammar.is_recursive:
        raise _runs_on(param, repr(closer[0]))
    lark.include(bodies | grammar.rules_as_terminals)
    padded = lark.lexeme(f"({grammar.start.upper()} & {text}) {literal(padding)}")
    return lark.until(padded, tag, length, lazy=True)


def _leaves_closer(grammar: InputGrammar, padding: str, tag: str) -> bool:
    """Returns whether an input's last lexeme is sure to end where the closer starts."""
    if grammar.is_recursive:
        return not grammar.lexeme_may_run_into(literal((padding + tag)[0]))
    if padding and grammar.lexeme_may_run_into(literal(padding[0])):
        return False
    return not grammar.input_may_run_into(literal(padding + tag[0]))


def _runs_on(param: str, what: str) -> Unsupported:
    reason = "in this model's format, a recursive grammar cannot have a terminal"
    return Unsupported(param, f"{reason} that may either end or go on with {what}")

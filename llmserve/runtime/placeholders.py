"""Recognises text that stands in for a value, because its author expected it to be replaced."""

import re

_VARIABLE = re.compile(r"\$\{[A-Za-z_][\w.]*([:?-][^}]*)?\}")
# A generated password may hold any of these characters, so each form has to be the whole value.
_STAND_IN = re.compile(
    r"""
      \$\{.*\} | \$\(.*\) | \{\{.*\}\} | `.*`
    | \$[A-Z]+(_[A-Z0-9]+)* | %[A-Za-z_]+% | <[A-Za-z _-]+> | \{[A-Za-z_]+\}
    | (?i: \$\w*(key|token|secret)s?_?\d* | (\$?env:|os\.environ/)\w+
         | (\w+-)?your[_-]?(api|admin)?[_-]?(key|token)([_-]?here)? )
    """,
    re.VERBOSE,
)


def has_variable(text: str) -> bool:
    """Says whether the text holds a `${VARIABLE}`, with or without a default."""
    return bool(_VARIABLE.search(text))


def stands_for_a_secret(text: str) -> bool:
    """Says whether the text is a placeholder in the syntax of any common shell or template."""
    return has_variable(text) or bool(_STAND_IN.fullmatch(text.removeprefix("Bearer ")))

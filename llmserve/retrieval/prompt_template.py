"""Renders a request's features as a prompt, with a Jinja template that is kept with the model."""

from collections.abc import Mapping
from typing import Any

import jinja2
from jinja2 import meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llmserve.protocol.errors import InvalidRequest, Unsupported
from llmserve.tokenization.vocabulary import Vocabulary, unescape

_SANDBOX = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined)
# A feature may be called `range` or `namespace`.
_WITHOUT_GLOBALS = ImmutableSandboxedEnvironment()
_WITHOUT_GLOBALS.globals.clear()


class FeatureTemplate:
    def __init__(self, source: str) -> None:
        """Raises `ValueError` if the template has a syntax error."""
        try:
            self._template = _SANDBOX.from_string(source)
            self._names = meta.find_undeclared_variables(_WITHOUT_GLOBALS.parse(source))
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"line {error.lineno}: {error.message}") from error

    def render(self, features: Mapping[str, Any], vocabulary: Vocabulary) -> str:
        """Returns the prompt. Control tokens in the features are escaped, and so stay text."""
        if unused := features.keys() - self._names:
            param = f"features.{min(unused)[:100]}"
            raise Unsupported(param, "the model's template does not use it")
        given = {name: value for name, value in features.items() if value is not None}
        escaped = {name: vocabulary.escape_all(value) for name, value in given.items()}
        try:
            return self._template.render(escaped)
        except Exception as error:  # A template is a program, and can raise anything.
            message = f"The model's template refused these features: {unescape(str(error))[:300]}"
            raise InvalidRequest(message, param="features") from error

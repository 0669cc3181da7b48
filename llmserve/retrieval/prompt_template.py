"""A prompt from a request's features, by a template that is kept with the model."""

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
        """Raises `ValueError`."""
        try:
            self._template = _SANDBOX.from_string(source)
            self._names = meta.find_undeclared_variables(_WITHOUT_GLOBALS.parse(source))
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"line {error.lineno}: {error.message}") from error

    def render(self, features: Mapping[str, Any], vocabulary: Vocabulary) -> str:
        """Control tokens in the template count as such, and those in features as text."""
        for name in sorted(features.keys() - self._names):
            raise Unsupported(f"features.{name[:100]}", "the model's template does not use it")
        given = {name: value for name, value in features.items() if value is not None}
        shielded = {name: vocabulary.escape_all(value) for name, value in given.items()}
        try:
            return self._template.render(shielded)
        except Exception as error:  # A template is a program, and can raise anything.
            message = f"The model's template refused these features: {unescape(str(error))[:300]}"
            raise InvalidRequest(message, param="features") from error

"""Helpers and flags for the commands that have no settings file."""

from typing import Annotated, Any

from typer import Option


def option(metavar: str, about: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=about, show_default=False)


Text = str | None
Texts = list[str] | None
Number = int | None

Tokenizer = Annotated[Text, option("ID", "Use this tokenizer for models that name none.")]
TritonRelease = Annotated[Text, option("YY.MM", "The models are to run on this Triton release.")]

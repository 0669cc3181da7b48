"""Helpers and flags for the commands that have no settings file."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option


def valued(metavar: str, about: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=about, show_default=False)


def switch(names: str, about: str) -> Any:
    return Option(names, help=about, show_default=False)


Text = str | None
Texts = list[str] | None
Number = int | None

EnginePython = Annotated[Path | None, valued("PATH", "Run the engine with this interpreter.")]
Tokenizer = Annotated[Text, valued("ID", "Use this tokenizer for models that name none.")]
TritonRelease = Annotated[Text, valued("YY.MM", "The models are to run on this Triton release.")]

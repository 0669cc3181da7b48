"""Declares flags for the commands that have no settings file."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option


def option(metavar: str, about: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=about, show_default=False)


Text = str | None
Texts = list[str] | None
Number = int | None
ApiKey = Annotated[
    Text, Option(metavar="KEY", envvar="LLMSERVE_API_KEY", help="Send this API key.")
]
Authority = Annotated[
    Path | None, Option(metavar="FILE", exists=True, help="Trust this CA certificate.")
]

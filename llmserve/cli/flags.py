"""Declares flags for the commands that have no settings file."""

from typing import Any

from typer import Option


def option(metavar: str, about: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=about, show_default=False)


Text = str | None
Texts = list[str] | None
Number = int | None

"""Failures as one line that says what to do."""

import contextlib
from collections.abc import Iterator

import typer

from llmserve.repository.errors import RepositoryError
from llmserve.triton.errors import TritonError


class UsageError(Exception):
    """The settings, or this machine, do not allow what was asked."""


@contextlib.contextmanager
def reported() -> Iterator[None]:
    try:
        yield
    except (UsageError, RepositoryError, TritonError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from error

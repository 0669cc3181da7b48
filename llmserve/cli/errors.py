"""Failures as one line that says what to do."""

import contextlib
from collections.abc import Iterator

import typer

from llmserve.errors import UsageError
from llmserve.repository.errors import RepositoryError
from llmserve.triton.errors import TritonError


@contextlib.contextmanager
def reported() -> Iterator[None]:
    try:
        yield
    except (UsageError, RepositoryError, TritonError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from error

"""Reports an error that the user can mend as one line, and exits with status 1."""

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

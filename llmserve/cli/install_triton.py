"""Defines the `llmserve install-triton` command."""

from pathlib import Path
from typing import Annotated

import typer

from llmserve.cli.flags import option
from llmserve.errors import UsageError, join_errors
from llmserve.logs import configure_logging


def install_triton(
    model_repository: Annotated[Path | None, option("DIR", "Add its models' packages.")] = None,
) -> None:
    """Install the bundled Triton now, so that `serve` needs no network for it."""
    from llmserve.repository.reader import checked_repository
    from llmserve.runtime.preflight import install_all_requirements
    from llmserve.triton.installation import install_bundled

    configure_logging("info")
    installation = install_bundled()
    if model_repository and installation.private_python:
        repository = checked_repository(model_repository)
        if errors := install_all_requirements(installation.private_python, repository):
            raise UsageError(join_errors(errors))
    typer.echo(installation.executable)

"""`llmserve install-triton`."""

from pathlib import Path
from typing import Annotated

import typer

from llmserve.cli.errors import reported
from llmserve.cli.flags import valued
from llmserve.errors import UsageError
from llmserve.runtime.logs import configure_logging


def install_triton(
    model_repository: Annotated[Path | None, valued("DIR", "With its models' packages.")] = None,
) -> None:
    """Install the bundled Triton now, so that `serve` needs no network for it."""
    from llmserve.repository.reader import checked_repository
    from llmserve.runtime.provisioning import provide_for_all
    from llmserve.triton.installation import install_bundled

    configure_logging("info")
    with reported():
        installation = install_bundled()
        if model_repository and installation.private_python:
            repository = checked_repository(model_repository)
            for name, fault in provide_for_all(installation.private_python, repository).items():
                raise UsageError(f"{name}: {fault}")
        typer.echo(installation.executable)

"""`llmserve install-triton`."""

import typer

from llmserve.cli.errors import reported
from llmserve.cli.logs import configure_logging


def install_triton() -> None:
    """Install the bundled Triton now, so that `serve` needs no network for it."""
    from llmserve.triton.installation import install_bundled

    configure_logging("info")
    with reported():
        typer.echo(install_bundled().executable)

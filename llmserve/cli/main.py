"""Builds the `llmserve` command. Its subcommands import lazily, so that help is quick."""

from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from llmserve import __version__
from llmserve.cli.batch import batch
from llmserve.cli.check import check
from llmserve.cli.doctor import doctor
from llmserve.cli.headless import headless
from llmserve.cli.install_triton import install_triton
from llmserve.cli.metrics_proxy import metrics_proxy
from llmserve.cli.models import models
from llmserve.cli.package import package
from llmserve.cli.serve import SettingsCommand, serve, triton
from llmserve.errors import UsageError
from llmserve.triton.errors import TritonError


class _ReportingGroup(TyperGroup):
    """Reports an error that the user can mend as one line, and exits with status 1."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except (UsageError, TritonError) as error:
            typer.echo(f"error: {error}", err=True)
            raise typer.Exit(1) from error


app = typer.Typer(
    cls=_ReportingGroup,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(cls=SettingsCommand)(serve)
app.command(cls=SettingsCommand)(triton)
for command in (headless, package, doctor, check, batch, metrics_proxy, install_triton):
    app.command()(command)
app.add_typer(models, name="models")


def _show_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"llmserve {__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """The OpenAI-compatible front door to NVIDIA Triton Inference Server."""


def main() -> None:
    app(prog_name="llmserve")

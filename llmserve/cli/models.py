"""`llmserve models`: managing the models of a running server."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from llmserve.cli.errors import reported
from llmserve.cli.flags import valued

models = typer.Typer(
    help="List, load, unload, promote and roll back the models of a running server.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

_Name = Annotated[str, Argument(metavar="NAME")]
_Version = Annotated[int | None, valued("N", "One version, as `list` numbers them.")]
_Url = Annotated[str, Option("--url", metavar="URL", envvar="LLMSERVE_URL", help="Any frontend.")]
_Key = Annotated[
    str | None,
    Option(
        "--admin-key",
        "--api-key",
        metavar="KEY",
        envvar=["LLMSERVE_ADMIN_KEY", "LLMSERVE_API_KEY"],
        help="The admin key. If the server has none, an API key.",
    ),
]
_Ca = Annotated[Path | None, Option(metavar="FILE", exists=True, help="The authority to trust.")]
_URL = "http://127.0.0.1:9000"


@models.command("list")
def list_(url: _Url = _URL, key: _Key = None, ca: _Ca = None) -> None:
    """Show each version, its share of the traffic, and where it is loaded."""
    from llmserve.cli.admin_client import AdminClient, table

    with reported():
        typer.echo(table(AdminClient(url, key, ca).models()))


@models.command()
def load(
    name: _Name, version: _Version = None, url: _Url = _URL, key: _Key = None, ca: _Ca = None
) -> None:
    """Load a model, or another version beside the live one."""
    _order("load", name, url, key, ca, version=version)


@models.command()
def unload(
    name: _Name, version: _Version = None, url: _Url = _URL, key: _Key = None, ca: _Ca = None
) -> None:
    """Unload a model or one version, once its replies have ended."""
    _order("unload", name, url, key, ca, version=version)


@models.command()
def promote(
    name: _Name,
    version: Annotated[int | None, valued("N", "[default: the newest]")] = None,
    step: Annotated[list[float] | None, valued("PERCENT", "[default: 10, 50, 100]")] = None,
    step_seconds: Annotated[float | None, valued("SECONDS", "At each. [default: 10]")] = None,
    strategy: Annotated[
        str | None, valued("NAME", "auto (default), side-by-side or rolling.")
    ] = None,
    url: _Url = _URL,
    key: _Key = None,
    ca: _Ca = None,
) -> None:
    """Load a version, prove it, and move the traffic to it in steps. Rolls back on errors."""
    pace = {"steps": step or None, "step_seconds": step_seconds, "strategy": strategy}
    _order("promote", name, url, key, ca, version=version, **pace)


@models.command()
def rollback(name: _Name, url: _Url = _URL, key: _Key = None, ca: _Ca = None) -> None:
    """Call off a promotion that is under way, or else go back to the previous version."""
    _order("rollback", name, url, key, ca)


def _order(verb: str, name: str, url: str, key: str | None, ca: Path | None, **body: Any) -> None:
    from llmserve.cli.admin_client import AdminClient, table

    with reported():
        client = AdminClient(url, key, ca)
        client.order(verb, name, body, on_progress=typer.echo)
        typer.echo(table(client.models()))

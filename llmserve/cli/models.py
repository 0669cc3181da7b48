"""Defines the `llmserve models` commands, which manage the models of a running server."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from llmserve.cli.flags import Number, Text, option

models = typer.Typer(
    help="List, load, unload, promote and roll back the models of a running server.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

_Name = Annotated[str, Argument(metavar="NAME")]
_Version = Annotated[Number, option("N", "Act on this version only.")]
_Base = Annotated[Text, option("NAME", "Act on this model, if several take adapters.")]
_BaseVersion = Annotated[Number, option("N", "Act on this version. [default: the live one]")]
_Url = Annotated[str, Option("--url", metavar="URL", envvar="LLMSERVE_URL", help="Call this URL.")]
_Key = Annotated[
    Text,
    Option(
        "--admin-key",
        "--api-key",
        metavar="KEY",
        envvar=["LLMSERVE_ADMIN_KEY", "LLMSERVE_API_KEY"],
        help="Send this admin key, or an API key if the server has no admin key.",
    ),
]
_Ca = Annotated[Path | None, Option(metavar="FILE", exists=True, help="Trust this CA certificate.")]
_URL = "http://127.0.0.1:9000"


@models.command("list")
def list_(url: _Url = _URL, key: _Key = None, ca: _Ca = None) -> None:
    """Show each version, its share of the traffic, and where it is loaded."""
    from llmserve.cli.admin_client import AdminClient, table

    typer.echo(table(AdminClient(url, key, ca).models()))


@models.command()
def load(
    name: _Name, version: _Version = None, url: _Url = _URL, key: _Key = None, ca: _Ca = None
) -> None:
    """Load a model, or another version beside the live one."""
    _control("load", name, url, key, ca, version=version)


@models.command()
def unload(
    name: _Name, version: _Version = None, url: _Url = _URL, key: _Key = None, ca: _Ca = None
) -> None:
    """Unload a model or one version once its running requests have ended, or cancel its load."""
    _control("unload", name, url, key, ca, version=version)


@models.command()
def promote(
    name: _Name,
    version: Annotated[Number, option("N", "Promote this one. [default: the newest]")] = None,
    step: Annotated[
        list[float] | None, option("PERCENT", "Step through these shares. [default: 10, 50, 100]")
    ] = None,
    step_seconds: Annotated[
        float | None, option("SECONDS", "Stay this long at each step. [default: 10]")
    ] = None,
    strategy: Annotated[
        Text, option("NAME", "Use auto (default), side-by-side or rolling.")
    ] = None,
    url: _Url = _URL,
    key: _Key = None,
    ca: _Ca = None,
) -> None:
    """Load a version, smoke-test it, and move the traffic to it in steps. Roll back on errors."""
    schedule = {"steps": step or None, "step_seconds": step_seconds, "strategy": strategy}
    _control("promote", name, url, key, ca, version=version, **schedule)


@models.command()
def rollback(name: _Name, url: _Url = _URL, key: _Key = None, ca: _Ca = None) -> None:
    """Cancel a promotion that is under way, or else go back to the previous version."""
    _control("rollback", name, url, key, ca)


@models.command()
def load_adapter(
    name: _Name,
    source: Annotated[str, Argument(metavar="SOURCE")],
    model: _Base = None,
    version: _BaseVersion = None,
    replace: Annotated[bool, Option("--replace", help="Replace an adapter of this name.")] = False,
    url: _Url = _URL,
    key: _Key = None,
    ca: _Ca = None,
) -> None:
    """Serve a LoRA adapter, from a folder on the replicas or a Hugging Face id, as NAME."""
    path = str(Path(source).absolute()) if source and Path(source).is_dir() else source
    body = {"model": model, "version": version, "lora_path": path, "load_inplace": replace}
    _control_adapter("load", name, url, key, ca, **body)


@models.command()
def unload_adapter(
    name: _Name,
    model: _Base = None,
    version: _BaseVersion = None,
    url: _Url = _URL,
    key: _Key = None,
    ca: _Ca = None,
) -> None:
    """Stop serving a LoRA adapter. Its running requests carry on."""
    _control_adapter("unload", name, url, key, ca, model=model, version=version)


def _control_adapter(
    action: str, name: str, url: str, key: Text, ca: Path | None, **body: Any
) -> None:
    from llmserve.cli.admin_client import AdminClient, table

    client = AdminClient(url, key, ca)
    client.control_adapter(action, {"lora_name": name} | body)
    typer.echo(table(client.models()))


def _control(action: str, name: str, url: str, key: Text, ca: Path | None, **body: Any) -> None:
    from llmserve.cli.admin_client import AdminClient, table

    client = AdminClient(url, key, ca)
    client.control(action, name, body, on_progress=typer.echo)
    typer.echo(table(client.models()))

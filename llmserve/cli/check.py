"""Defines the `llmserve check` command."""

from collections import Counter
from typing import Annotated

import typer
from typer import Option

from llmserve.cli.flags import ApiKey, Authority, Texts, option


def check(
    url: Annotated[
        str, Option("--url", metavar="URL", envvar="LLMSERVE_URL", help="Check the server here.")
    ] = "http://127.0.0.1:9000",
    api_key: ApiKey = None,
    ca: Authority = None,
    model: Annotated[
        Texts, option("NAME", "Check this model, not every listed one. This flag may be repeated.")
    ] = None,
    timeout: Annotated[
        float, Option(metavar="SECONDS", min=1, max=86_400, help="Give each request this long.")
    ] = 120,
    prompt_tokens: Annotated[
        int, Option(metavar="N", min=256, help="The long prompt has up to this many tokens.")
    ] = 10_000,
) -> None:
    """Try a running server as a client would. The exit status is 1 on a fault."""
    from llmserve.check.outcomes import Outcome
    from llmserve.check.server import Server
    from llmserve.check.suite import find_models, run_checks
    from llmserve.cli.admin_client import connect

    counts = Counter[Outcome]()
    with connect(url, api_key, ca) as http:
        server = Server(http, timeout)
        models = find_models(server, model or [])
        width = max(len("MODEL"), *(len(found.name) for found in models))
        row = f"{{:{width}}}  {{:12}}  {{:14}}  {{}}".format
        typer.echo(f"Checking the server at {server.url}, whose API is at {server.url}/v1.\n")
        typer.echo(row("MODEL", "CHECK", "RESULT", "DETAIL"))
        for found in models:
            for result in run_checks(found, prompt_tokens):
                typer.echo(row(found.name, result.check, result.outcome, result.detail))
                counts[result.outcome] += 1
    typer.echo("\n" + ", ".join(f"{counts[kind]} {kind.lower()}" for kind in Outcome) + ".")
    if counts[Outcome.FAILED]:
        raise typer.Exit(1)

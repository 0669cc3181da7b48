"""Defines the `llmserve batch` command."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from llmserve.cli.flags import ApiKey, Authority, option
from llmserve.errors import UsageError

if TYPE_CHECKING:
    import httpx

    from llmserve.batch.run import Batch

_SOME_FAILED = 3


def batch(
    file: Annotated[
        Path, Argument(metavar="FILE", exists=True, help="Run the requests in this JSONL file.")
    ],
    url: Annotated[
        str, Option("--url", metavar="URL", envvar="LLMSERVE_URL", help="Call the server here.")
    ] = "http://127.0.0.1:9000",
    output: Annotated[
        Path | None,
        option("FILE", "Write the results here, not to NAME.results.jsonl.", "--output", "-o"),
    ] = None,
    api_key: ApiKey = None,
    ca: Authority = None,
    concurrency: Annotated[
        int, Option(metavar="N", min=1, max=512, help="Send this many requests at once.")
    ] = 32,
    timeout: Annotated[
        float, Option(metavar="SECONDS", min=1, max=86_400, help="Wait this long for a reply.")
    ] = 3600,
    retry_seconds: Annotated[
        float,
        Option(metavar="SECONDS", min=0, help="Retry a busy or absent server for this long."),
    ] = 300,
    retry_failed: Annotated[
        bool, Option("--retry-failed", help="Send again the lines whose results are errors.")
    ] = False,
) -> None:
    """Run a file in OpenAI's batch format against a server, at low priority.

    Run the same command again to resume. The exit status is 1 if the run stopped early, and 3 if
    it finished and some results are errors.
    """
    import asyncio

    from llmserve.batch.run import open_batch

    http = _connect(url, api_key, ca, timeout)
    output = output or file.parent / f"{file.stem}.results.jsonl"
    try:
        with open_batch(file, output, retry_failed=retry_failed) as opened:
            try:
                asyncio.run(_run(opened, http, concurrency, retry_seconds))
            finally:
                _summarise(opened, output)
    except OSError as error:
        raise UsageError(f"cannot read {file} or write {output}: {error}") from error
    if opened.output.failed:
        raise typer.Exit(_SOME_FAILED)


def _connect(url: str, key: str | None, ca: Path | None, timeout: float) -> "httpx.AsyncClient":
    import ssl

    import httpx

    from llmserve.cli.admin_client import connect

    with connect(url, key, ca) as checked:
        return httpx.AsyncClient(
            base_url=checked.base_url,
            headers=checked.headers,
            verify=ssl.create_default_context(cafile=ca),
            timeout=httpx.Timeout(timeout, connect=checked.timeout.connect),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
        )


async def _run(
    opened: "Batch", http: "httpx.AsyncClient", concurrency: int, retry_seconds: float
) -> None:
    from llmserve.batch.sender import Sender

    def warn(message: str) -> None:
        typer.echo(f"\nwarning: {message}", err=True)

    left = opened.total - len(opened.output.done)
    label = f"Running {left} of {opened.total} lines"
    async with http:
        with typer.progressbar(length=left, label=label, show_pos=True, file=sys.stderr) as bar:
            await opened.run(Sender(http, retry_seconds, warn), concurrency, lambda: bar.update(1))


def _summarise(opened: "Batch", output: Path) -> None:
    done, failed = len(opened.output.done), opened.output.failed
    typer.echo(f"{done - failed} succeeded and {failed} failed. The results are in {output}.")
    if (left := opened.total - done) > 0:
        typer.echo(f"Run the same command again for the remaining {left}.")

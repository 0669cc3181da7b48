"""Defines the `llmserve metrics-proxy` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from llmserve.cli.flags import Texts, option
from llmserve.logs import configure_logging


def metrics_proxy(
    triton_metrics_url: Annotated[
        list[str],
        Option(
            metavar="URL",
            envvar="LLMSERVE_TRITON_METRICS_URL",
            help="Scrape Triton's metrics here. Repeat the flag for each replica.",
        ),
    ],
    multiproc_dir: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            envvar=["LLMSERVE_MULTIPROC_DIR", "PROMETHEUS_MULTIPROC_DIR"],
            help="Read vLLM's metrics from this folder, Triton's PROMETHEUS_MULTIPROC_DIR.",
        ),
    ] = None,
    model_name: Annotated[
        Texts, option("MODEL[:VERSION]=NAME", "vLLM's metrics call this Triton model NAME.")
    ] = None,
    model_repository: Annotated[
        Path | None,
        Option(metavar="DIR", exists=True, file_okay=False, help="Read those names from here."),
    ] = None,
    host: Annotated[str, Option(metavar="ADDRESS", envvar="LLMSERVE_HOST")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="NUMBER", envvar="LLMSERVE_PORT", min=0, max=65535)] = 9002,
) -> None:
    """Serve Triton's metrics and all of vLLM's as one, beside a Triton with the stock backend."""
    from llmserve.runtime.metrics_proxy import run_proxy

    configure_logging("info")
    run_proxy(triton_metrics_url, multiproc_dir, model_name or [], model_repository, host, port)

"""Defines the `llmserve headless` command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from llmserve.cli.flags import Number, Text, Texts, option
from llmserve.logs import configure_logging


def headless(
    model: Annotated[
        Text,
        Argument(
            metavar="MODEL",
            help="Give a Hugging Face id or a folder, or else one of the repository's models.",
            show_default=False,
        ),
    ] = None,
    model_repository: Annotated[
        Path | None, option("DIR", "Read the model.json that the leader reads from here.")
    ] = None,
    node_rank: Annotated[Number, option("N", "This node has rank N. The leader has 0.")] = None,
    master_addr: Annotated[Text, option("ADDRESS", "The leader is at this address.")] = None,
    engine_arg: Annotated[
        Texts, option("KEY=VALUE", "Set a key of model.json. This flag may be repeated.")
    ] = None,
    engine_python: Annotated[
        Path | None,
        Option(
            metavar="PATH", envvar="LLMSERVE_ENGINE_PYTHON", help="Run vLLM with this interpreter."
        ),
    ] = None,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        Option(envvar="LLMSERVE_LOG_LEVEL", help="At debug, vLLM's own log is shown too."),
    ] = "info",
) -> None:
    """Run one more node of a vLLM model that spans machines. Its leader runs `serve`."""
    from llmserve.runtime.headless import run_headless
    from llmserve.runtime.layers import key_values

    configure_logging(log_level)
    arguments = key_values(engine_arg or [], "--engine-arg", as_json=True)
    flags = {"node_rank": node_rank, "master_addr": master_addr}
    arguments |= {key: value for key, value in flags.items() if value is not None}
    run_headless(model, model_repository, arguments, engine_python, log_level)

"""`llmserve serve`: its flags."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from llmserve.cli.errors import reported
from llmserve.cli.logs import configure_logging


def serve(
    context: Context,
    models: Annotated[
        list[str] | None, Argument(metavar="MODEL", help="Hugging Face ids or folders.")
    ] = None,
    model_repository: Annotated[
        Path | None, Option(metavar="DIR", help="Serve a Triton repository instead of MODELs.")
    ] = None,
    engine: Annotated[
        str | None, Option(metavar="NAME", help="auto (default), vllm, transformers or synthetic.")
    ] = None,
    engine_args: Annotated[
        list[str] | None,
        Option("--engine-arg", metavar="KEY=VALUE", help="A key of model.json. Repeatable."),
    ] = None,
    engine_python: Annotated[
        Path | None, Option(metavar="PATH", help="The interpreter that runs the engine.")
    ] = None,
    served_model_name: Annotated[
        list[str] | None,
        Option("--served-model-name", metavar="NAME", help="What clients call it. One per MODEL."),
    ] = None,
    host: Annotated[str | None, Option(metavar="ADDRESS", help="[default: 127.0.0.1]")] = None,
    port: Annotated[
        int | None, Option(metavar="NUMBER", help="0 picks a free one. [default: 9000]")
    ] = None,
    api_key: Annotated[
        list[str] | None, Option("--api-key", metavar="KEY", help="Require this key. Repeatable.")
    ] = None,
    public_metrics: Annotated[
        bool | None, Option("--public-metrics/--no-public-metrics", help="Let /metrics go keyless.")
    ] = None,
    tool_call_parser: Annotated[
        str | None,
        Option(metavar="NAME", help="auto (default), hermes, llama3, mistral or generic."),
    ] = None,
    schema_in_prompt: Annotated[
        bool | None,
        Option(
            "--schema-in-prompt/--no-schema-in-prompt",
            help="Show a response format's schema to the model. [default: on]",
        ),
    ] = None,
    ignore_unknown_fields: Annotated[
        bool | None,
        Option(
            "--ignore-unknown-fields/--refuse-unknown-fields",
            help="What to do with request fields that aren't implemented. [default: refuse]",
        ),
    ] = None,
    log_level: Annotated[
        str | None, Option(metavar="LEVEL", help="debug, info (default), warning or error.")
    ] = None,
    config: Annotated[
        Path | None, Option(metavar="FILE", envvar="LLMSERVE_CONFIG", help="A YAML settings file.")
    ] = None,
) -> None:
    """Serve models through Triton, behind OpenAI's API.

    A flag beats an LLMSERVE_* variable, which beats the settings file.
    """
    from llmserve.cli.settings import load_settings

    with reported():
        flags = {name: value for name, value in context.params.items() if name != "config"}
        settings = load_settings(flags, os.environ, config)
        configure_logging(settings.log_level)

        from llmserve.cli.server import run_server

        run_server(settings)

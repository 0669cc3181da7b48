"""`llmserve serve`: its flags."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context
from typer.core import TyperCommand

from llmserve.cli import flags
from llmserve.cli.errors import reported
from llmserve.cli.flags import Number, Text, Texts, switch, valued
from llmserve.runtime.logs import configure_logging

_RESTRICTED_API = "--openai-restricted-api"


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Typer has no flag that both repeats and takes three values, so they become one."""
        for at in reversed([at for at, word in enumerate(args) if word == _RESTRICTED_API]):
            args[at + 1 : at + 4] = [json.dumps(args[at + 1 : at + 4])]
        return super().parse_args(ctx, args)


def serve(
    context: Context,
    # What to serve.
    models: Annotated[Texts, Argument(metavar="MODEL", help="Hugging Face ids or folders.")] = None,
    model_repository: flags.Repository = None,
    triton_url: Annotated[
        Texts, valued("HOST:PORT", "A running Triton's gRPC. Repeatable.")
    ] = None,
    served_model_name: Annotated[Texts, valued("NAME", "Its name for clients, per MODEL.")] = None,
    engine: flags.Engine = None,
    engine_args: Annotated[
        Texts, valued("KEY=VALUE", "A key of model.json. Repeatable.", "--engine-arg")
    ] = None,
    engine_python: flags.EnginePython = None,
    max_batch_size: Annotated[Number, valued("N", "Requests that a MODEL runs at once.")] = None,
    gpu: flags.Gpu = None,
    model_control_mode: flags.ControlMode = None,
    load_model: flags.LoadModel = None,
    # Reaching Triton.
    in_process: Annotated[bool | None, switch("--in-process", "Embed Triton.")] = None,
    triton_metrics_url: Annotated[Texts, valued("URL", "That Triton's metrics.")] = None,
    routing: Annotated[Text, valued("NAME", "prefix (default) or round-robin.")] = None,
    engine_timeout: flags.EngineTimeout = None,
    required_model: Annotated[Texts, valued("NAME", "Be ready only if this one is.")] = None,
    triton_header: Annotated[Texts, valued("KEY=VALUE", "For its restricted APIs.")] = None,
    triton_tls: Annotated[bool | None, switch("--triton-tls", "Reach it over TLS.")] = None,
    triton_ca: Annotated[
        Path | None, valued("FILE", "The authority to trust. Implies TLS.")
    ] = None,
    triton_client_cert: Annotated[Path | None, valued("FILE", "For mutual TLS.")] = None,
    triton_client_key: Annotated[Path | None, valued("FILE", "For mutual TLS.")] = None,
    # Prompts and replies.
    tokenizer: flags.Tokenizer = None,
    chat_template: Annotated[Path | None, valued("FILE", "In place of each model's own.")] = None,
    context_length: Annotated[Number, valued("N", "The most tokens in prompt and reply.")] = None,
    tool_call_parser: Annotated[
        Text, valued("NAME", "auto (default), hermes, llama3, mistral or generic.")
    ] = None,
    reasoning_parser: Annotated[
        Text, valued("NAME", "auto (default), think, mistral or none.")
    ] = None,
    schema_in_prompt: Annotated[
        bool | None,
        switch(
            "--schema-in-prompt/--no-schema-in-prompt", "Show the model a format. [default: on]"
        ),
    ] = None,
    default_max_tokens: Annotated[Number, valued("N", "For requests that set no limit.")] = None,
    lora_separator: Annotated[Text, valued("TEXT", "Name adapters MODEL, TEXT, ADAPTER.")] = None,
    # HTTP.
    host: flags.Host = None,
    port: Annotated[
        Number, valued("NUMBER", "0 picks a free one. [default: 9000]", "--port", "--openai-port")
    ] = None,
    workers: Annotated[Number, valued("N", "Frontend processes. [default: 1]")] = None,
    tls_cert: Annotated[Path | None, valued("FILE", "Serve HTTPS with this chain.")] = None,
    tls_key: Annotated[Path | None, valued("FILE", "Its key, if it is not in there.")] = None,
    cors_origin: Annotated[Texts, valued("ORIGIN", "Let this site's pages call.")] = None,
    drain_seconds: flags.DrainSeconds = None,
    # Keys and limits.
    api_key: Annotated[Texts, valued("KEY", "Require this key. Repeatable.")] = None,
    api_key_file: Annotated[Path | None, valued("FILE", "More keys, one to a line.")] = None,
    admin_key: Annotated[Texts, valued("KEY", "For managing models. Repeatable.")] = None,
    admin_key_file: Annotated[Path | None, valued("FILE", "More of those.")] = None,
    key_requests_per_minute: Annotated[Number, valued("N", "For each key.")] = None,
    key_tokens_per_minute: Annotated[Number, valued("N", "For each key.")] = None,
    key_concurrency: Annotated[Number, valued("N", "Requests at once, for each key.")] = None,
    max_concurrent_requests: Annotated[Number, valued("N", "In all. [default: 1024]")] = None,
    max_queued_requests: Annotated[Number, valued("N", "Past those. [default: as many]")] = None,
    client_timeout: Annotated[
        float | None, valued("SECONDS", "To send a request, or to read on. [default: 60]")
    ] = None,
    public_metrics: Annotated[
        bool | None, switch("--public-metrics/--no-public-metrics", "Let /metrics go keyless.")
    ] = None,
    ignore_unknown_fields: Annotated[
        bool | None,
        switch(
            "--ignore-unknown-fields/--refuse-unknown-fields",
            "What to do with request fields that aren't implemented. [default: refuse]",
        ),
    ] = None,
    http_max_input_size: Annotated[Number, valued("BYTES", "[default: 64 MiB]")] = None,
    # Logs and traces.
    log_requests: Annotated[
        bool | None, switch("--log-requests/--no-log-requests", "A JSON line each. [default: on]")
    ] = None,
    log_prompts: Annotated[bool | None, switch("--log-prompts", "With each one's body.")] = None,
    otlp_endpoint: Annotated[Text, valued("URL", "Send spans to this OTLP/HTTP collector.")] = None,
    # The rest of what Triton's stock frontend takes.
    openai_restricted_api: Annotated[
        Texts, valued("APIS KEY VALUE", "Require this header for these APIs. Repeatable.")
    ] = None,
    enable_kserve_frontends: Annotated[
        bool | None, switch("--enable-kserve-frontends", "Open Triton's own HTTP and gRPC ports.")
    ] = None,
    kserve_http_port: Annotated[Number, valued("NUMBER", "[default: 8000]")] = None,
    kserve_grpc_port: Annotated[Number, valued("NUMBER", "[default: 8001]")] = None,
    expose_triton: flags.ExposeTriton = None,
    backend: Annotated[Text, valued("NAME", "Not needed: contracts are recognised.")] = None,
    max_tool_call_parse_bytes: Annotated[
        Number, valued("BYTES", "Cut a reply that may call tools at this length.")
    ] = None,
    tritonserver_log_verbose_level: flags.TritonVerbosity = None,
    uvicorn_log_level: Annotated[Text, valued("LEVEL", "For the HTTP server's own log.")] = None,
    log_level: flags.LogLevel = None,
    config: flags.Config = None,
) -> None:
    """Serve models through Triton, behind OpenAI's API.

    A flag beats an LLMSERVE_* variable, which beats the settings file.
    """
    from llmserve.runtime.layers import load_settings
    from llmserve.runtime.settings import Settings

    given = {name: value for name, value in context.params.items() if name != "config"}
    given["openai_restricted_api"] = (
        openai_restricted_api and f"[{','.join(openai_restricted_api)}]"
    )
    with reported():
        settings = load_settings(Settings, given, os.environ, config)
        configure_logging(settings.log_level)

        from llmserve.runtime.server import run_server

        run_server(settings)

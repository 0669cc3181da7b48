"""`llmserve triton`: its flags."""

import os
from typing import Annotated

from typer import Context

from llmserve.cli import flags
from llmserve.cli.errors import reported
from llmserve.cli.flags import valued
from llmserve.runtime.logs import configure_logging


def triton(
    context: Context,
    model_repository: flags.Repository = None,
    host: flags.Host = None,
    grpc_port: Annotated[int | None, valued("NUMBER", "For frontends. [default: 8001]")] = None,
    metrics_port: Annotated[
        int | None, valued("NUMBER", "For /metrics and /health. [default: 8002]")
    ] = None,
    expose_triton: flags.ExposeTriton = None,
    model_control_mode: flags.ControlMode = None,
    load_model: flags.LoadModel = None,
    engine: flags.Engine = None,
    engine_python: flags.EnginePython = None,
    gpu: flags.Gpu = None,
    engine_timeout: flags.EngineTimeout = None,
    drain_seconds: flags.DrainSeconds = None,
    tritonserver_log_verbose_level: flags.TritonVerbosity = None,
    log_level: flags.LogLevel = None,
    config: flags.Config = None,
) -> None:
    """Run a replica for `serve --triton-url`: Triton, llmserve's backend, and merged metrics."""
    from llmserve.runtime.layers import load_settings
    from llmserve.runtime.settings import ReplicaSettings

    given = {name: value for name, value in context.params.items() if name != "config"}
    with reported():
        settings = load_settings(ReplicaSettings, given, os.environ, config)
        configure_logging(settings.log_level)

        from llmserve.runtime.replica import run_replica

        run_replica(settings)

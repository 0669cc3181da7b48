"""The `llmserve triton` command. Its flags are declared in `runtime/settings.py`."""

from typer import Context

from llmserve.cli.settings_command import Config


def triton(context: Context, config: Config = None) -> None:
    """Run a Triton replica for `serve --triton-url`, with llmserve's backend and merged metrics."""
    from llmserve.runtime.replica import run_replica

    run_replica(context.obj)

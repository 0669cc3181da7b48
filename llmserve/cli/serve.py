"""The `llmserve serve` command. Its flags are declared in `runtime/settings.py`."""

from typer import Context

from llmserve.cli.settings_command import Config


def serve(context: Context, config: Config = None) -> None:
    """Serve models through Triton, behind OpenAI's API."""
    from llmserve.runtime.server import run_server

    run_server(context.obj)

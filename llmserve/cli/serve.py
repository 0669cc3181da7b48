"""Defines `serve` and `triton`, whose flags are generated from `runtime/settings.py`."""

import inspect
import itertools
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from llmserve.logs import configure_logging

if TYPE_CHECKING:
    from llmserve.runtime.declaration import Setting

_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool}

Config = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        envvar="LLMSERVE_CONFIG",
        help="Read settings from this YAML file. LLMSERVE_* variables override it, and flags"
        " override both.",
    ),
]


def serve(context: typer.Context, config: Config = None) -> None:
    """Serve models through Triton, behind OpenAI's API.

    The flags and the YAML file of `vllm serve` work too, such as --max-model-len and -tp.
    """
    from llmserve.runtime.server import run_server

    run_server(context.obj)


def triton(context: typer.Context, config: Config = None) -> None:
    """Run a Triton replica for `serve --triton-url`, with llmserve's backend and merged metrics."""
    from llmserve.runtime.replica import run_replica

    run_replica(context.obj)


class SettingsCommand(TyperCommand):
    """Passes the validated settings to the command's function as `context.obj`.

    The flags are added only once the command is chosen, so that `llmserve --help` stays quick.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        from llmserve.runtime.declaration import settings_of
        from llmserve.runtime.settings import COMMANDS
        from llmserve.runtime.vllm_flags import FlagError, split_flags

        self._model = COMMANDS[str(self.name)]
        settings = [setting for setting in settings_of(self._model).values() if setting.flag]
        self.params = [*_flags(settings), *self.params]
        for setting in settings:
            # Typer has no flag that both repeats and takes several values, so they become one.
            if (count := len(setting.metavar.split())) > 1:
                for at in reversed([i + 1 for i, word in enumerate(args) if word == setting.flag]):
                    args[at : at + count] = [json.dumps(args[at : at + count])]
        self._vllm_options: dict[str, Any] = {}
        if "engine_args" in self._model.model_fields:
            own = {
                flag: 0 if param.is_flag else 1  # type: ignore[attr-defined]
                for param in self.get_params(ctx)
                for flag in (*param.opts, *param.secondary_opts)
                if flag.startswith("-")
            }
            try:
                args, self._vllm_options = split_flags(args, own)
            except FlagError as error:
                ctx.fail(str(error))
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        from llmserve.runtime.layers import load_settings

        flags, ctx.params = ctx.params, {}
        file = flags.pop("config")
        ctx.obj = load_settings(
            self._model, flags | self._vllm_options, os.environ, file and Path(file)
        )
        configure_logging(ctx.obj.log_level)
        return super().invoke(ctx)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        flags: list[Any] = self.get_params(ctx)
        for section, group in itertools.groupby(flags, lambda flag: flag.rich_help_panel):
            with formatter.section(section or "Other"):
                formatter.write_dl([flag.get_help_record(ctx) for flag in group])


def _flags(settings: "list[Setting]") -> list[Any]:
    """Typer builds flags only from a function's signature, so this gives it such a function."""

    def function() -> None: ...

    parameters = [_parameter(setting) for setting in settings]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command()(function)
    return typer.main.get_command(app).params


def _parameter(setting: "Setting") -> inspect.Parameter:
    """Returns a parameter that defaults to None, which leaves the value to the other sources."""
    kind = _TYPES.get(setting.schema["type"], list[str])
    text = setting.help
    if kind == list[str] and setting.flag != "MODEL":
        text += " This flag may be repeated."
    if setting.default:
        text += f" [default: {setting.default}]"
    shown: dict[str, Any] = {"help": text, "rich_help_panel": setting.section}
    if setting.flag == "MODEL":
        flag = typer.Argument(None, metavar=setting.flag, show_default=False, **shown)
    else:
        names = f"{setting.flag}/{setting.negative}".removesuffix("/"), *setting.alias.split()
        flag = typer.Option(None, *names, metavar=setting.metavar or None, **shown)
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(setting.name, keyword, default=flag, annotation=kind | None)

"""Defines the `llmserve package` command."""

import inspect
import signal
from pathlib import Path
from typing import Annotated, Any, get_origin

from typer import Argument, Context, Option, echo

from llmserve.errors import UsageError
from llmserve.logs import configure_logging
from llmserve.packaging.kinds import KINDS
from llmserve.packaging.options import FLAGS, PackageOptions


def package(
    context: Context,
    kind: Annotated[str, Argument(metavar="KIND", help=f"Choose one of {', '.join(KINDS)}.")],
    source: Annotated[
        str, Argument(metavar="SOURCE", help="Give a Hugging Face id, a folder or a file.")
    ],
    name: Annotated[str, Option("--name", metavar="NAME", help="Clients call the model this.")],
    model_repository: Annotated[
        str,
        Option(metavar="DIR", envvar="TRITON_MODEL_REPOSITORY", help="Add to this, or create it."),
    ],
    **flags: Any,
) -> None:
    """Add a model, or a new version of one, to a Triton repository."""
    from llmserve.packaging.package import package_source
    from llmserve.repository.source import refuse_cloud

    configure_logging("info")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as for Ctrl-C.
    refuse_cloud(model_repository)
    if kind not in KINDS:
        raise UsageError(f"there is no KIND '{kind}': use one of {', '.join(KINDS)}")
    if not name.strip():
        raise UsageError("--name is empty")
    origin = context.get_parameter_source("max_batch_size")
    if KINDS[kind].is_tensor_model and origin and origin.name == "ENVIRONMENT":
        del flags["max_batch_size"]  # Batching mixes clients' rows, so it takes the flag.
    given = _parse({key: value for key, value in flags.items() if value})
    options = PackageOptions(kind, source, name, Path(model_repository).expanduser(), **given)
    for line in package_source(options, lambda text: echo(f"warning: {text}", err=True)):
        echo(line)


def _parse(flags: dict[str, Any]) -> dict[str, Any]:
    """Converts the values of the flags that typer cannot convert."""
    from llmserve.repository.releases import checked_release
    from llmserve.runtime.layers import key_values
    from llmserve.runtime.model_settings import interpreter_at

    parsers: dict[str, Any] = {
        "adapter": lambda pairs: key_values(pairs, "--adapter"),
        "engine_arg": lambda pairs: key_values(pairs, "--engine-arg", as_json=True),
        "engine_python": interpreter_at,
        "triton_release": checked_release,
    }
    try:
        return flags | {key: parse(flags[key]) for key, parse in parsers.items() if key in flags}
    except ValueError as error:
        raise UsageError(str(error)) from error


def _signature() -> inspect.Signature:
    """Returns the command's signature, with a parameter for each of `FLAGS` in place of `flags`."""
    *parameters, rest = inspect.signature(package).parameters.values()
    for flag, field in FLAGS.items():
        value_type = list[str] if get_origin(field.type) is dict else field.type
        default = Option(None, flag, show_default=False, **field.metadata)
        parameters.append(
            inspect.Parameter(field.name, rest.KEYWORD_ONLY, default=default, annotation=value_type)
        )
    return inspect.Signature(parameters)


package.__signature__ = _signature()  # type: ignore[attr-defined]

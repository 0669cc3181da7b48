"""The flags that several commands share. None has a default here: the settings do."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option


def valued(metavar: str, about: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=about, show_default=False)


def switch(names: str, about: str) -> Any:
    return Option(names, help=about, show_default=False)


Text = str | None
Texts = list[str] | None
Number = int | None

Repository = Annotated[str | None, valued("DIR", "A Triton model repository.")]
Engine = Annotated[str | None, valued("NAME", "auto (default), vllm, transformers or synthetic.")]
EnginePython = Annotated[Path | None, valued("PATH", "The interpreter that runs the engine.")]
Gpu = Annotated[bool | None, switch("--gpu/--no-gpu", "Insist on a GPU, or hide them all.")]
Host = Annotated[str | None, valued("ADDRESS", "Where to listen. [default: 127.0.0.1]")]
ControlMode = Annotated[
    str | None, valued("MODE", "none (default), or explicit to load and unload while running.")
]
LoadModel = Annotated[
    list[str] | None, valued("NAME", "In explicit mode, load this at the start; * for all.")
]
ExposeTriton = Annotated[
    bool | None, switch("--expose-triton", "Let Triton's keyless ports listen beyond loopback.")
]
LogLevel = Annotated[str | None, valued("LEVEL", "debug, info (default), warning or error.")]
TritonVerbosity = Annotated[int | None, valued("N", "Above 0, show Triton's verbose log.")]
Tokenizer = Annotated[str | None, valued("ID", "For models whose backend cannot report its own.")]
TritonRelease = Annotated[str | None, valued("YY.MM", "The image that is to run it.")]
EngineTimeout = Annotated[
    float | None, valued("SECONDS", "Give up on a busy engine this silent. [default: 300]")
]
DrainSeconds = Annotated[
    float | None, valued("SECONDS", "What SIGTERM leaves running replies. [default: 30]")
]
Config = Annotated[
    Path | None, Option(metavar="FILE", envvar="LLMSERVE_CONFIG", help="A YAML settings file.")
]

"""Defines the `llmserve doctor` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from llmserve.cli.flags import Text, option


def doctor(
    model_repository: Annotated[
        str | None,
        Option(metavar="DIR", envvar="TRITON_MODEL_REPOSITORY", help="Check the models here."),
    ] = None,
    triton_release: Annotated[Text, option("YY.MM", "Assume this release of Triton.")] = None,
    vllm_version: Annotated[Text, option("VERSION", "Assume this version of vLLM.")] = None,
    tensorrt_llm_version: Annotated[Text, option("VERSION", "Assume this version.")] = None,
    gpus: Annotated[int | None, Option(metavar="N", min=0, help="Assume N GPUs.")] = None,
    tokenizer: Annotated[
        Text, option("ID", "Use this tokenizer for models that name none.")
    ] = None,
    chat_template: Annotated[Path | None, option("FILE", "Use this chat template.")] = None,
) -> None:
    """Find what would fail minutes into a load, with no GPU. The exit status is 1 on an error."""
    from llmserve.doctor.examination import examine
    from llmserve.doctor.machine import Overrides
    from llmserve.repository.profile import Profile

    defaults = Profile(tokenizer=tokenizer, chat_template=chat_template)
    overrides = Overrides(triton_release, vllm_version, tensorrt_llm_version, gpus)
    summary, findings = examine(model_repository, defaults, overrides)
    typer.echo(summary)
    for finding in findings:
        typer.echo(f"{finding.level}: {finding}")
    if any(finding.is_error for finding in findings):
        raise typer.Exit(1)
    typer.echo("No errors were found.")

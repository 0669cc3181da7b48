"""Defines the `llmserve doctor` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from llmserve.cli import flags
from llmserve.cli.flags import option


def doctor(
    model_repository: Annotated[
        str | None,
        Option(metavar="DIR", envvar="TRITON_MODEL_REPOSITORY", help="Check the models here."),
    ] = None,
    triton_release: flags.TritonRelease = None,
    vllm_version: Annotated[str | None, option("VERSION", "Assume this version of vLLM.")] = None,
    tensorrt_llm_version: Annotated[str | None, option("VERSION", "Assume this version.")] = None,
    gpus: Annotated[int | None, Option(metavar="N", min=0, help="Assume N GPUs.")] = None,
    tokenizer: flags.Tokenizer = None,
    chat_template: Annotated[Path | None, option("FILE", "Use this chat template.")] = None,
) -> None:
    """Find what would fail minutes into a load, with no GPU. The exit status is 1 on an error."""
    from llmserve.doctor.examination import examine
    from llmserve.repository.profile import Profile

    summary, findings = examine(
        model_repository,
        Profile(tokenizer=tokenizer, chat_template=chat_template),
        release=triton_release,
        vllm=vllm_version,
        tensorrt_llm=tensorrt_llm_version,
        gpus=gpus,
    )
    typer.echo(summary)
    for finding in findings:
        typer.echo(f"{'error' if finding.is_error else 'warning'}: {finding}")
    if any(finding.is_error for finding in findings):
        raise typer.Exit(1)
    typer.echo("No errors were found.")

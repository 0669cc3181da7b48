"""`llmserve doctor`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from llmserve.cli import flags
from llmserve.cli.errors import reported
from llmserve.cli.flags import valued


def doctor(
    model_repository: Annotated[
        str | None,
        Option(metavar="DIR", envvar="TRITON_MODEL_REPOSITORY", help="Check its models."),
    ] = None,
    triton_release: flags.TritonRelease = None,
    vllm_version: Annotated[str | None, valued("VERSION", "In place of the installed one.")] = None,
    tensorrt_llm_version: Annotated[str | None, valued("VERSION", "Likewise.")] = None,
    gpus: Annotated[int | None, Option(metavar="N", min=0, help="In place of those here.")] = None,
    tokenizer: flags.Tokenizer = None,
    chat_template: Annotated[Path | None, valued("FILE", "As for serve.")] = None,
) -> None:
    """Find what would fail minutes into a load. Needs no GPU. Exits with 1 on a fault."""
    from llmserve.doctor.examination import examine
    from llmserve.repository.profile import Profile

    with reported():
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
        typer.echo(f"{'fault' if finding.is_fault else 'warning'}: {finding}")
    if any(finding.is_fault for finding in findings):
        raise typer.Exit(1)
    typer.echo("No fault found.")

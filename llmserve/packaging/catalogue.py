"""`package --catalog`, and `package catalog`, which replaces one."""

import secrets
from collections.abc import Mapping
from pathlib import Path

import typer

from llmserve.errors import UsageError
from llmserve.packaging.steps import CopyFile
from llmserve.repository.layout import family_of, folder_name
from llmserve.repository.reader import stored_versions
from llmserve.repository.rollout import read_rollout
from llmserve.retrieval.catalogue import read_template
from llmserve.retrieval.catalogue_file import CATALOGUE, PROMPT_TEMPLATE, read_catalogue


def checked_copies(catalogue: str | None, template: str | None) -> list[CopyFile]:
    if not catalogue:
        if template:
            raise UsageError("--prompt-template needs --catalog")
        return []
    read_catalogue(Path(catalogue))
    if template and not read_template(Path(template)):
        raise UsageError(f"--prompt-template: there is no file {template}")
    files = {CATALOGUE: catalogue, PROMPT_TEMPLATE: template}
    return [CopyFile(Path(given).absolute(), name) for name, given in files.items() if given]


def replace_in_live_version(repository: Path, name: str, copies: list[CopyFile]) -> Path:
    family = folder_name(name)
    if not (versions := stored_versions(repository, family) if repository.is_dir() else None):
        raise UsageError(f"{repository} has no model '{name}'")
    rollout = read_rollout(repository, family)
    version = rollout.live if rollout and rollout.live in versions else max(versions)
    folder = versions[version] / str(version)
    for copy in copies:
        draft = folder / f".{secrets.token_hex(4)}.draft"
        try:
            CopyFile(copy.source, draft.name).run(folder, repository)
            draft.replace(folder / copy.target)
        except OSError as error:
            raise UsageError(f"cannot write in {folder}: {error.strerror}") from error
        finally:
            draft.unlink(missing_ok=True)
    if others := _with_a_catalogue(versions) - {version}:
        listed = ", ".join(map(str, sorted(others)))
        typer.echo(f"warning: these versions keep the catalogue that they have: {listed}", err=True)
    return folder / CATALOGUE


def warn_if_catalogue_is_lost(written: Path) -> None:
    versions = stored_versions(written.parents[1], family_of(written.parent.name))
    if _with_a_catalogue(versions) and not (written / CATALOGUE).exists():
        typer.echo("warning: it has no --catalog, though an earlier version has one", err=True)


def _with_a_catalogue(versions: Mapping[int, Path]) -> set[int]:
    return {n for n, folder in versions.items() if (folder / str(n) / CATALOGUE).exists()}

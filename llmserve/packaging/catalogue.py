"""Adds an item catalogue to a new version (`--catalog`), or replaces one (`package catalog`)."""

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from llmserve.errors import UsageError
from llmserve.packaging.options import PackageOptions
from llmserve.packaging.steps import CopyFile
from llmserve.repository.layout import folder_name
from llmserve.repository.locking import replacing
from llmserve.repository.reader import stored_versions
from llmserve.repository.rollout import read_rollout
from llmserve.retrieval.catalogue import read_template
from llmserve.retrieval.catalogue_file import CATALOGUE, PROMPT_TEMPLATE, read_catalogue


def copy_steps(catalogue: str | None, template: str | None) -> list[CopyFile]:
    """Checks that the catalogue and the template can be read, and returns steps to copy them."""
    if catalogue:
        read_catalogue(Path(catalogue))
    elif template:
        raise UsageError("--prompt-template needs --catalog")
    if template and not read_template(Path(template)):
        raise UsageError(f"--prompt-template: there is no file {template}")
    files = {CATALOGUE: catalogue, PROMPT_TEMPLATE: template}
    return [CopyFile(Path(given).absolute(), name) for name, given in files.items() if given]


def replace_catalogue(options: PackageOptions, warn: Callable[[str], None]) -> Iterator[str]:
    """Makes SOURCE the catalogue of the model's live version, and yields the lines to print."""
    options.allow_only("a catalogue")
    if options.catalog or options.version_policy or not options.source:
        raise UsageError("give a catalogue as SOURCE, with no --catalog or --version-policy")
    copies = copy_steps(options.source, options.prompt_template)
    if options.dry_run:
        yield from ["# In the live version's folder:", *map(str, copies)]
        return
    repository, family = options.repository, folder_name(options.name)
    if not (repository.is_dir() and (versions := stored_versions(repository, family))):
        raise UsageError(f"{repository} has no model '{options.name}'")
    rollout = read_rollout(repository, family)
    live = rollout.live if rollout and rollout.live in versions else max(versions)
    folder = versions[live] / str(live)
    try:
        for copy in copies:
            with replacing(folder / copy.target) as draft:
                shutil.copyfile(copy.source, draft)
    except OSError as error:
        raise UsageError(f"cannot write in {folder}: {error.strerror}") from error
    if others := [str(version) for version in versions_with_catalogue(options) if version != live]:
        warn(f"these versions keep the catalogue that they have: {', '.join(others)}")
    yield f"Wrote {folder / CATALOGUE}"


def versions_with_catalogue(options: PackageOptions) -> list[int]:
    versions = stored_versions(options.repository, folder_name(options.name))
    return [n for n, folder in versions.items() if (folder / str(n) / CATALOGUE).exists()]

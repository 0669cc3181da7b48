"""Adding a version to a repository: whole or not at all, and over nothing."""

import contextlib
import logging
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelVersionPolicy

from llmserve.packaging.steps import Step
from llmserve.repository.errors import RepositoryError
from llmserve.repository.inspection import inspect
from llmserve.repository.layout import (
    CONFIG,
    STAGING_PREFIX,
    family_of,
    folder_name,
    newest_of_each_family,
)
from llmserve.repository.locking import locked
from llmserve.repository.reader import StoredModel, members_of, model_folders, versions_in
from llmserve.repository.rollout import hold_traffic, rollout_file

log = logging.getLogger("llmserve")

_MOUNTS = Path("/proc/self/mountinfo")


class Contents(NamedTuple):
    config: ModelConfig
    files: Mapping[str, str]
    """For the version's folder."""
    shared_files: Mapping[str, str] = {}
    """For the model's. The config must name each, by a name that tells its content."""


class Recipe(NamedTuple):
    steps: Sequence[Step]
    contents: Callable[[Path, Path], Contents]
    """From the folder that the steps have filled, and the path that it is going to have."""
    missing: Sequence[str] = ()
    """What the steps need, and this machine lacks."""
    advice: str = (
        "run this in NVIDIA's tritonserver:YY.MM-trtllm-python-py3 image,"
        " or point --toolchain at a checkout"
    )
    warnings: Sequence[str] = ()


def add_version(
    repository: Path, name: str, recipe: Recipe, policy: ModelVersionPolicy | None = None
) -> Path:
    """Returns the new version's folder."""
    if recipe.missing:
        raise RepositoryError(
            f"this machine lacks {', and '.join(recipe.missing)}: {recipe.advice}"
        )
    try:
        repository.mkdir(parents=True, exist_ok=True)
        repository = repository.resolve()
        _check_name(repository, name)
        with _staging(repository, folder_name(name)) as staged:
            for step in recipe.steps:
                log.info("%s", step)
                step.run(staged, repository)
            with locked(repository):
                family = folder_name(name)
                hold_traffic(repository, family)
                folder = _publish(staged, repository, family, recipe, policy)
                if StoredModel.read(folder.parent).policy == "latest":
                    rollout_file(repository, family).unlink(missing_ok=True)
                return folder
    except OSError as error:
        raise RepositoryError(f"cannot write the model in {repository}: {error}") from error


def version_policy(given: str) -> ModelVersionPolicy:
    if given == "all":
        return ModelVersionPolicy(all={})
    if latest := re.fullmatch(r"latest(?::([1-9][0-9]{0,8}))?", given):
        return ModelVersionPolicy(latest={"num_versions": int(latest[1] or 1)})
    if re.fullmatch(r"specific:[0-9]{1,9}(,[0-9]{1,9})*", given):
        return ModelVersionPolicy(specific={"versions": map(int, re.findall("[0-9]+", given))})
    raise RepositoryError(f"{given!r} is not a version policy: use latest[:N], all or specific:1,2")


def _check_name(repository: Path, name: str) -> None:
    if (repository / CONFIG).exists():
        raise RepositoryError(f"{repository} is one model: give the folder that holds it")
    for folder in model_folders(repository):
        for version in versions_in(folder):
            names = inspect({}, folder / str(version)).names
            is_ours = family_of(folder.name) == folder_name(name)
            if name in names and not is_ours:
                raise RepositoryError(f"{folder.name} is already served as '{name}'")
            if is_ours and names and name not in (*names, folder.name):
                raise RepositoryError(f"'{name}' would share a folder with '{names[0]}'")


def _publish(
    staged: Path, repository: Path, family: str, recipe: Recipe, policy: ModelVersionPolicy | None
) -> Path:
    members = members_of(repository, family)
    version = str(1 + max((v for member in members for v in versions_in(member)), default=0))
    folder = repository / family
    if members:
        (newest,) = newest_of_each_family(member.name for member in members)
        folder = repository / newest
        existing = StoredModel.read(folder).config
        contents = recipe.contents(staged, folder / version)
        if _essence(existing) == _essence(contents.config):
            if policy is not None and policy != existing.version_policy:
                raise RepositoryError(
                    f"{folder / CONFIG} has another version policy, and is never overwritten:"
                    " edit it, or leave out --version-policy"
                )
            _write(staged, contents.files)
            return staged.rename(folder / version)
        folder = repository / f"{family}@{version}"
        if policy is None and existing.version_policy.HasField("latest"):
            policy = existing.version_policy

    config, files, shared_files = recipe.contents(staged, folder / version)
    if policy is not None:
        config.version_policy.CopyFrom(policy)
    _write(staged, files)
    _write(
        staged.parent, {CONFIG: text_format.MessageToString(config, as_utf8=True), **shared_files}
    )
    staged.rename(staged.with_name(version))
    return staged.parent.rename(folder) / version


def _essence(config: ModelConfig) -> ModelConfig:
    essence = ModelConfig()
    essence.CopyFrom(config)
    essence.ClearField("version_policy")
    return essence


def _write(folder: Path, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")


@contextlib.contextmanager
def _staging(repository: Path, family: str) -> Iterator[Path]:
    """Triton takes any folder in a repository for a model, so that is the last resort.

    But a rename cannot cross mounts, and a repository is often one.
    """
    # `ismount` cannot see a bind mount from the same file system.
    mounts = (
        [line.split()[4] for line in _MOUNTS.read_text().splitlines()] if _MOUNTS.exists() else []
    )
    is_mount = str(repository).replace(" ", r"\040") in mounts or os.path.ismount(repository)
    outside = [] if is_mount else [repository.parent]
    places = [*outside, repository / family, repository]
    place = next((each for each in places if os.access(each, os.W_OK)), repository)
    model = place / f"{STAGING_PREFIX}{secrets.token_hex(4)}"
    (model / "version").mkdir(parents=True)
    try:
        yield model / "version"
    finally:
        shutil.rmtree(model, ignore_errors=True)

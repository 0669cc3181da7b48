"""Adds a version to a repository atomically, and never overwrites an existing file."""

import contextlib
import copy
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelVersionPolicy

from llmserve.errors import RepositoryError
from llmserve.logs import log
from llmserve.packaging.steps import Command, Step
from llmserve.repository import reader
from llmserve.repository.inspection import infer_profile
from llmserve.repository.layout import CONFIG, STAGING_PREFIX, family_of, folder_name
from llmserve.repository.locking import locked
from llmserve.repository.rollout import pin_live_version, rollout_file

_MOUNTS = Path("/proc/self/mountinfo")


class Contents(NamedTuple):
    config: ModelConfig
    files: Mapping[str, str] = {}
    """These go in the version's folder."""
    shared_files: Mapping[str, str] = {}
    """These go in the model's folder. Each name holds a hash, and appears in the config."""


class Recipe(NamedTuple):
    """Says how to make a version: run the steps, and then write the contents."""

    steps: Sequence[Step]
    contents: Callable[[Path, Path], Contents]
    """This takes the folder that the steps have filled, and the path that it will be moved to."""
    missing_files: Sequence[str] = ()
    """`contents` needs these, and this machine lacks them."""
    warnings: Sequence[str] = ()
    advice: str = (
        "run this in NVIDIA's tritonserver:YY.MM-trtllm-python-py3 image,"
        " or point --toolchain at a checkout"
    )

    @property
    def missing(self) -> list[str]:
        """Returns everything that the recipe needs and this machine lacks."""
        tools = (step.missing for step in self.steps if isinstance(step, Command) and step.missing)
        return list(dict.fromkeys([*tools, *self.missing_files]))


def add_version(
    repository: Path, name: str, recipe: Recipe, policy: ModelVersionPolicy | None = None
) -> Path:
    """Runs the recipe and returns the new version's folder, or raises `RepositoryError`."""
    if missing := recipe.missing:
        raise RepositoryError(f"this machine lacks {', and '.join(missing)}: {recipe.advice}")
    family = folder_name(name)
    try:
        repository.mkdir(parents=True, exist_ok=True)
        repository = reader.checked_repository(repository)
        _check_name(repository, name)
        with _staging(repository, family) as staged:
            for step in recipe.steps:
                log.info("%s", step)
                step.run(staged, repository)
            with locked(repository):
                pin_live_version(repository, family)
                folder = _publish(staged, repository, family, recipe, policy)
                if reader.StoredModel.read(folder.parent).policy == "latest":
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


def set_parameters(config: ModelConfig, parameters: Mapping[str, object]) -> None:
    """Sets parameters of a config. Triton's are all strings, so other values become JSON."""
    for key, value in parameters.items():
        config.parameters[key].string_value = value if isinstance(value, str) else json.dumps(value)


def _check_name(repository: Path, name: str) -> None:
    """Raises `RepositoryError` if another model has this public name, or the folder for it."""
    for folder in reader.model_folders(repository):
        for version in reader.versions_in(folder):
            names = infer_profile({}, folder / str(version)).names
            is_same_family = family_of(folder.name) == folder_name(name)
            if name in names and not is_same_family:
                raise RepositoryError(f"{folder.name} is already served as '{name}'")
            if is_same_family and names and name not in (*names, folder.name):
                raise RepositoryError(f"'{name}' would share a folder with '{names[0]}'")


def _publish(
    staged: Path, repository: Path, family: str, recipe: Recipe, policy: ModelVersionPolicy | None
) -> Path:
    """Moves the staged version into the newest model, or a new model if the configs differ."""
    version = str(1 + max(reader.stored_versions(repository, family), default=0))
    folder = repository / family
    if newest := reader.newest_member(repository, family):
        existing = newest.config
        contents = recipe.contents(staged, newest.folder / version)
        if _without_policy(existing) == _without_policy(contents.config):
            if policy is not None and policy != existing.version_policy:
                raise RepositoryError(
                    f"{newest.folder / CONFIG} has another version policy, and is never"
                    " overwritten: edit it, or leave out --version-policy"
                )
            _write(staged, contents.files)
            return staged.rename(newest.folder / version)
        folder = repository / f"{family}@{version}"
        if policy is None and existing.version_policy.HasField("latest"):
            policy = existing.version_policy

    config, files, shared_files = recipe.contents(staged, folder / version)
    if policy is not None:
        config.version_policy.CopyFrom(policy)
    _write(staged, files)
    config_text = text_format.MessageToString(config, as_utf8=True)
    _write(staged.parent, {CONFIG: config_text, **shared_files})
    staged.rename(staged.with_name(version))
    return staged.parent.rename(folder) / version


def _without_policy(config: ModelConfig) -> ModelConfig:
    config = copy.deepcopy(config)
    config.ClearField("version_policy")
    return config


def _write(folder: Path, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")


@contextlib.contextmanager
def _staging(repository: Path, family: str) -> Iterator[Path]:
    """Yields a temporary folder for a version, from which a rename can reach the repository.

    Triton takes any folder in a repository for a model, so it goes beside the repository, unless
    that is a mount point: a rename cannot cross mounts.
    """
    # `ismount` cannot see a bind mount from the same file system.
    table = _MOUNTS.read_text() if _MOUNTS.exists() else ""
    mounts = [line.split()[4] for line in table.splitlines()]
    is_mount = str(repository).replace(" ", r"\040") in mounts or os.path.ismount(repository)
    outside = [] if is_mount else [repository.parent]
    places = [*outside, repository / family, repository]
    place = next((folder for folder in places if os.access(folder, os.W_OK)), repository)
    model = place / f"{STAGING_PREFIX}{secrets.token_hex(4)}"
    (model / "version").mkdir(parents=True)
    try:
        yield model / "version"
    finally:
        shutil.rmtree(model, ignore_errors=True)

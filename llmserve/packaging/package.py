"""Writing repositories: for `package`, and for the MODELs of `serve`."""

import shlex
import signal
import sys
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import typer

from llmserve.cli.package import KINDS
from llmserve.doctor.arguments import unknown_keys
from llmserve.doctor.examination import examine_models
from llmserve.doctor.machine import Machine, locate
from llmserve.errors import UsageError
from llmserve.packaging.catalogue import (
    checked_copies,
    replace_in_live_version,
    warn_if_catalogue_is_lost,
)
from llmserve.packaging.language_models.model_json import model_json_recipe
from llmserve.packaging.language_models.tensorrt_llm import tensorrt_llm_recipe
from llmserve.packaging.options import PackageOptions
from llmserve.packaging.tensor_models.ensemble import ensemble_recipe
from llmserve.packaging.tensor_models.recipes import RECIPES
from llmserve.packaging.writer import Recipe, add_version, version_policy
from llmserve.repository.layout import family_of, folder_name
from llmserve.repository.releases import checked_release
from llmserve.repository.rollout import read_rollout
from llmserve.repository.source import refuse_cloud
from llmserve.runtime.layers import key_values
from llmserve.runtime.settings import Settings, interpreter_at
from llmserve.triton.installation import find


def package_models(settings: Settings, repository: Path) -> None:
    revision = settings.engine_args.get("revision")
    names = settings.served_model_name or settings.models
    for source, name in zip(settings.models, names, strict=True):
        if (repository / folder_name(name)).exists():
            raise UsageError(f"two models would be called '{name}': use --served-model-name")
        order = PackageOptions(
            source,
            name,
            revision=None if revision is None else str(revision),
            engine_arg=settings.engine_args,
            engine_python=settings.engine_python,
            max_batch_size=settings.max_batch_size,
        )
        add_version(repository, name, model_json_recipe(settings.engine, order))


def run_package(flags: Mapping[str, Any], *, is_batch_size_ambient: bool) -> None:
    is_tensor_model = flags["kind"] in (*RECIPES, "ensemble")
    if is_tensor_model and is_batch_size_ambient:  # It would mix the rows of different clients.
        flags = {**flags, "max_batch_size": None}
    refuse_cloud(flags["model_repository"])
    policy = version_policy(flags["version_policy"]) if flags["version_policy"] else None
    kind, order = flags["kind"], _order(flags)
    repository = Path(flags["model_repository"]).expanduser()
    if kind == "catalog":
        _replace_catalogue(flags, order, repository)
        return
    machine = Machine.detect(find()).but(order.triton_release)
    if is_tensor_model:
        recipe = _tensor_recipe(flags, order, repository)
        if policy is None and not (repository / order.name).exists():
            policy = version_policy("latest")  # As Triton's users expect.
    else:
        recipe = _text_recipe(kind, order)
        copies = checked_copies(flags["catalog"], flags["prompt_template"])
        recipe = recipe._replace(steps=[*recipe.steps, *copies])
        if kind != "tensorrt-llm":
            _check_keys(kind, order, machine)
    for warning in recipe.warnings:
        typer.echo(f"warning: {warning}", err=True)
    if flags["dry_run"]:
        for missing in recipe.missing:
            typer.echo(f"# This machine lacks {missing}.")
        heading = "# In the new version's folder:" if recipe.steps else "# No command is needed."
        typer.echo("\n".join([heading, *map(str, recipe.steps)]))
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that nothing is left half made.
    written = add_version(repository, order.name, recipe, policy)
    typer.echo(f"Wrote {written}")
    warn_if_catalogue_is_lost(written)
    family = family_of(written.parent.name)
    if rollout := read_rollout(written.parents[1], family):
        promote = shlex.join(["llmserve", "models", "promote", order.name])
        typer.echo(f"Version {rollout.live} keeps the traffic until: {promote}")
    # Not errors: the model may be meant for another machine.
    for finding in examine_models([written.parent], machine):
        typer.echo(f"warning: {finding}", err=True)


def _replace_catalogue(flags: Mapping[str, Any], order: PackageOptions, repository: Path) -> None:
    order.allow_only("a catalogue")
    if flags["catalog"] or flags["version_policy"]:
        raise UsageError("give a catalogue as SOURCE, with no --catalog or --version-policy")
    copies = checked_copies(order.source, flags["prompt_template"])
    if flags["dry_run"]:
        typer.echo("\n".join(["# In the live version's folder:", *map(str, copies)]))
    else:
        typer.echo(f"Wrote {replace_in_live_version(repository, order.name, copies)}")


def _check_keys(engine: str, order: PackageOptions, machine: Machine) -> None:
    """Before anything is written, as a version is never overwritten."""
    if "served_model_name" in order.engine_arg:
        raise UsageError("give the public name as --name, not as an engine argument")
    is_stock = order.backend == "stock"
    vllm = machine.vllm if is_stock else locate(str(order.engine_python or sys.executable), "vllm")
    for finding in unknown_keys(order.engine_arg, engine, vllm):
        if finding.is_fault:
            raise UsageError(finding.message)


def _text_recipe(kind: str, order: PackageOptions) -> Recipe:
    if kind == "tensorrt-llm":
        return tensorrt_llm_recipe(order)
    if kind in ("vllm", "transformers"):
        return model_json_recipe(kind, order)
    raise UsageError(f"there is no KIND '{kind}': use {KINDS}")


def _tensor_recipe(flags: Mapping[str, Any], order: PackageOptions, repository: Path) -> Recipe:
    if flags["catalog"] or flags["prompt_template"]:
        raise UsageError("--catalog and --prompt-template apply only to language models")
    if order.name != folder_name(order.name) or order.name == "stats":
        raise UsageError(
            "--name goes in URLs: use letters, digits, '.', '_' and '-', but not 'stats'"
        )
    try:
        if flags["kind"] == "ensemble":
            return ensemble_recipe(order, repository)
        return RECIPES[flags["kind"]](order)
    except OSError as error:
        raise UsageError(
            f"cannot read {error.filename or order.source}: {error.strerror}"
        ) from error


def _order(flags: Mapping[str, Any]) -> PackageOptions:
    if not flags["name"].strip():
        raise UsageError("--name is empty")
    if flags["backend"] not in (None, "llmserve", "stock"):
        raise UsageError("--backend must be llmserve or stock")
    given = {each.name: flags[each.name] for each in fields(PackageOptions) if flags[each.name]}
    readers: dict[str, Callable[[Any], object]] = {
        "adapter": lambda pairs: key_values(pairs, "--adapter"),
        "engine_arg": lambda pairs: key_values(pairs, "--engine-arg", as_json=True),
        "engine_python": lambda path: interpreter_at(Path(path)),
        "triton_release": checked_release,
        "calibration_data": Path,
        "toolchain": Path,
    }
    try:
        given |= {name: read(given[name]) for name, read in readers.items() if name in given}
    except ValueError as error:
        raise UsageError(str(error)) from error
    return PackageOptions(**given)

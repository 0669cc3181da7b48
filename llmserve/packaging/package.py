"""Packages one source into a repository, for `llmserve package` and the MODELs of `serve`."""

import pkgutil
import shlex
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace

from llmserve.doctor.arguments import unknown_keys
from llmserve.doctor.examination import examine_models
from llmserve.doctor.machine import Machine, Overrides, locate
from llmserve.errors import UsageError
from llmserve.packaging import catalogue
from llmserve.packaging.kinds import KINDS
from llmserve.packaging.language_models.model_json import model_json_recipe
from llmserve.packaging.options import PackageOptions
from llmserve.packaging.writer import Recipe, add_version, version_policy
from llmserve.repository.layout import folder_name
from llmserve.repository.rollout import read_rollout
from llmserve.triton.installation import find


def package_for_serving(options: PackageOptions) -> None:
    """Writes one MODEL of `llmserve serve` to its temporary repository. The kind is the engine."""
    if (options.repository / folder_name(options.name)).exists():
        raise UsageError(f"two models would be called '{options.name}': use --served-model-name")
    if (revision := options.engine_arg.get("revision")) is not None:
        options = replace(options, revision=str(revision))
    add_version(options.repository, options.name, model_json_recipe(options))


def package_source(options: PackageOptions, warn: Callable[[str], None]) -> Iterator[str]:
    """Does the work of `llmserve package`, and yields the lines of its output as it goes."""
    policy = version_policy(options.version_policy) if options.version_policy else None
    if options.kind == "catalog":
        yield from catalogue.replace_catalogue(options, warn)
        return
    machine = Machine.detect(find()).with_overrides(Overrides(options.triton_release))
    if KINDS[options.kind].is_tensor_model:
        recipe = _tensor_model_recipe(options)
        if policy is None and not (options.repository / options.name).exists():
            policy = version_policy("latest")  # This is what Triton's users expect.
    else:
        recipe = _language_model_recipe(options, machine)
    for message in recipe.warnings:
        warn(message)
    if options.dry_run:
        yield from (f"# This machine lacks {missing}." for missing in recipe.missing)
        yield "# In the new version's folder:" if recipe.steps else "# No command is needed."
        yield from map(str, recipe.steps)
        return

    written = add_version(options.repository, options.name, recipe, policy)
    yield f"Wrote {written}"
    if not options.catalog and catalogue.versions_with_catalogue(options):
        warn("this version has no --catalog, though an earlier version has one")
    if rollout := read_rollout(options.repository, folder_name(options.name)):
        promote = shlex.join(["llmserve", "models", "promote", options.name])
        yield f"Version {rollout.live} keeps the traffic until you run: {promote}"
    # Even errors are only warnings here, because the model may be meant for another machine.
    for finding in examine_models([written.parent], machine):
        warn(str(finding))


def _recipe(options: PackageOptions) -> Recipe:
    recipe: Recipe = pkgutil.resolve_name(f"{__package__}.{KINDS[options.kind].recipe}")(options)
    return recipe


def _language_model_recipe(options: PackageOptions, machine: Machine) -> Recipe:
    if options.kind == "tensorrt-llm" and options.backend in (None, "stock"):
        recipe = _recipe(replace(options, backend=None))
    else:
        recipe = model_json_recipe(options)
        _check_engine_arguments(options, machine)
    copies = catalogue.copy_steps(options.catalog, options.prompt_template)
    return recipe._replace(steps=[*recipe.steps, *copies])


def _check_engine_arguments(options: PackageOptions, machine: Machine) -> None:
    """Refuses an unknown argument before it is written, because a version is never overwritten."""
    if "served_model_name" in options.engine_arg:
        raise UsageError("give the public name as --name, not as an engine argument")
    python = str(options.engine_python or sys.executable)
    vllm = machine.vllm if options.is_stock else locate(python, "vllm")
    for finding in unknown_keys(options.engine_arg, options.kind, vllm):
        if finding.is_error:
            raise UsageError(finding.message)


def _tensor_model_recipe(options: PackageOptions) -> Recipe:
    if options.catalog or options.prompt_template:
        raise UsageError("--catalog and --prompt-template apply only to language models")
    if options.name != folder_name(options.name) or options.name == "stats":
        raise UsageError(
            "--name goes in URLs: use letters, digits, '.', '_' and '-', but not 'stats'"
        )
    try:
        return _recipe(options)
    except OSError as error:
        path = error.filename or options.source
        raise UsageError(f"cannot read {path}: {error.strerror}") from error

"""Runs a node that has no Triton and no API, for a vLLM model that spans machines."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llmserve.errors import RepositoryError, UsageError
from llmserve.packaging.options import PackageOptions
from llmserve.packaging.package import package_for_serving
from llmserve.repository.layout import family_of, folder_name
from llmserve.repository.reader import StoredModel, checked_repository, current_models
from llmserve.repository.rollout import plan_for
from llmserve.worker.link import end_group
from llmserve.worker.node import Node
from llmserve.worker.spec import LoadError, ModelSpec

_PACKAGE = Path(__file__).parents[1]


def run_headless(
    model: str | None,
    repository: Path | None,
    engine_arguments: Mapping[str, Any],
    engine_python: Path | None = None,
    log_level: str = "info",
) -> None:
    """Runs until SIGINT or SIGTERM, or raises `UsageError` once this node or its leader has failed.

    With a `repository`, `model` names one of its models, and may be None if it has only one.
    """
    if "model" in engine_arguments:
        raise UsageError("give the model as MODEL, not as an engine argument")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), tempfile.TemporaryDirectory() as folder:
        scratch, overrides = Path(folder), dict(engine_arguments)
        if repository:
            stored = _find(checked_repository(repository), model)
        elif model:
            options = PackageOptions("vllm", model, model, scratch / "models", engine_arg=overrides)
            package_for_serving(options)  # `serve MODEL` does the same on the leader.
            stored, overrides = _find(options.repository, None), {}
        else:
            raise UsageError("give a MODEL or --model-repository, as the leader has")
        (version,) = stored.served_folders
        node = Node(stored.name, str(version), overrides, log_level)
        _check(node)
        python = stored.parameters.get("engine_python") or engine_python or sys.executable
        raise UsageError(_run(node, Path(python).expanduser(), scratch))


def _find(repository: Path, name: str | None) -> StoredModel:
    """Returns the model, with the one version that a leader loads from this repository."""
    families = sorted(map(family_of, current_models(repository)))
    if not families:
        raise RepositoryError(f"the model repository {repository} holds no model")
    chosen = [family for family in families if name is None or family == folder_name(name)]
    if len(chosen) != 1:
        raise RepositoryError(f"give one of the repository's models: {', '.join(families)}")
    (family,) = chosen
    model, *others = (
        StoredModel.read(repository / member).with_versions(versions)
        for member, versions in plan_for(repository, family).items()
    )
    if others or len(model.served_versions) != 1:
        raise RepositoryError(f"{family} must load exactly one version to span machines")
    if not model.has_model_json or model.parameters.get("engine", "auto") not in ("auto", "vllm"):
        raise RepositoryError(f"{family} is not on the vllm engine, so it cannot span machines")
    return model


def _check(node: Node) -> None:
    """Refuses a node that could never join, without the wait for vLLM's import."""
    try:
        arguments = ModelSpec.read(node.model, Path(node.folder)).arguments | node.overrides
    except LoadError as error:
        raise RepositoryError(str(error)) from error
    if "data_parallel_address" in arguments:  # vLLM ranks such nodes by other arguments.
        return
    nodes = str(arguments.get("nnodes", 1))
    if not nodes.isdecimal() or int(nodes) < 2:
        raise UsageError("set the engine argument 'nnodes' to 2 or more, here and on the leader")
    if str(arguments.get("node_rank")) not in map(str, range(1, int(nodes))):
        raise UsageError(f"give a --node-rank from 1 to {int(nodes) - 1}: the leader has rank 0")
    if not arguments.get("master_addr"):
        raise UsageError("give the leader's address as --master-addr")


def _run(node: Node, python: Path, scratch: Path) -> str:
    """Runs the node's process, and returns the reason why it stopped."""
    # The link lets the engine's Python import llmserve without seeing the rest of this environment.
    (scratch / "llmserve").symlink_to(_PACKAGE)
    search_path = os.pathsep.join(filter(None, [str(scratch), os.environ.get("PYTHONPATH")]))
    connection, node_end = socket.socketpair()
    try:
        with node_end:
            process = subprocess.Popen(
                [str(python), "-P", "-m", "llmserve.worker.headless", json.dumps(node._asdict())],
                env=os.environ | {"PYTHONPATH": search_path},
                stdin=node_end.fileno(),
                start_new_session=True,
            )
    except OSError as error:
        return f"cannot run the engine's Python {python}: {error.strerror}"
    try:
        with connection, connection.makefile(encoding="utf-8") as reasons:
            reason = reasons.readline().strip()
    finally:
        end_group(process)
    return reason or f"the engine exited with status {process.returncode}"

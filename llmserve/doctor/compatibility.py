"""Checks that a Triton release's stock backends can run on the vLLM and TensorRT-LLM at hand."""

from collections.abc import Iterator
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

from llmserve.doctor.findings import Finding, warning
from llmserve.doctor.machine import Machine, Package
from llmserve.doctor.source_tree import SourceTree, imports_from
from llmserve.repository.releases import base_version

_OWN_BACKEND = "or name llmserve as the model's backend, which follows its own vLLM"


class Import(NamedTuple):
    """Names what the backend imports in a range of Triton releases, and the vLLMs that have it."""

    name: str
    first_release: str
    last_release: str
    since: str
    gone_in: str = "999"


# These come from the backend's release branches up to 26.01, resolved against each release of vLLM.
# The backend's later history shows that it imported `vllm.inputs.data` until 26.03.
_IMPORTS = (
    Import("vllm.engine.metrics", "24.12", "25.09", "0.5.1", "0.11.1"),
    Import("vllm.sampling_params.GuidedDecodingParams", "25.01", "25.10", "0.6.3", "0.12.0"),
    Import("vllm.config.VllmConfig", "25.02", "26.01", "0.6.4"),
    Import("vllm.v1.metrics.loggers.build_1_2_5_buckets", "25.10", "26.01", "0.7.1", "0.30.0"),
    Import("vllm.inputs.data", "25.11", "26.03", "0.5.1", "0.19.0"),
    Import("vllm.sampling_params.StructuredOutputsParams", "25.11", "26.01", "0.11.0"),
    Import("vllm.v1.metrics.stats.MultiModalCacheStats", "25.12", "26.01", "0.11.1"),
)
_NEED_NVIDIAS_BUILD = ("25.10", "25.11", "25.12")


def check_vllm_backend(machine: Machine) -> Iterator[Finding]:
    release, vllm = machine.triton_release, machine.vllm
    if not vllm:
        return
    shipped = machine.shipped.vllm if machine.shipped else None
    fix = f"use vLLM {shipped}" if shipped else "use the vLLM that it came with"
    is_shipped = bool(shipped) and base_version(vllm.version) == base_version(shipped or "")
    # The source is better evidence than the table: either side may have been patched.
    if machine.stock_backend and vllm.root:
        missing, is_known = _missing_by_source(machine.stock_backend, vllm.root), True
    else:
        missing, is_known = _missing_by_table(release or "", vllm), is_shipped
    backend = f"The stock vLLM backend{f' of Triton {release}' if release else ''}"
    for name in missing:
        yield Finding(
            f"{backend} imports {name}, which vLLM {vllm.version} lacks: {fix}, {_OWN_BACKEND}"
        )
    if not missing and release in _NEED_NVIDIAS_BUILD and not (is_shipped or "nv" in vllm.version):
        yield Finding(
            f"{backend} passes `stat_loggers` to a function that takes it only in NVIDIA's build"
            f" of vLLM {shipped}: use that build, {_OWN_BACKEND}"
        )
    elif release and not missing and not is_known:
        yield warning(
            f"Triton {release} and vLLM {vllm.version} were not released together, though no"
            " conflict is known: run this where both are installed, to check their source"
        )


def check_tensorrt_llm_backend(machine: Machine) -> Iterator[Finding]:
    release, installed = machine.triton_release, machine.tensorrt_llm
    if not (installed and release):
        return
    shipped = machine.shipped.tensorrt_llm if machine.shipped else None
    if not shipped:
        yield warning(f"No TensorRT-LLM image is known for Triton {release}")
    elif base_version(installed.version) != base_version(shipped):
        yield Finding(
            f"Triton {release}'s TensorRT-LLM backend was compiled against {shipped}, not"
            f" {installed.version}: use the version that its image came with",
            # If the version is installed beside Triton, the table may be what is wrong.
            is_error=installed.root is None,
        )


def _missing_by_table(release: str, vllm: Package) -> list[str]:
    version = base_version(vllm.version)
    return [
        entry.name
        for entry in _IMPORTS
        if entry.first_release <= release <= entry.last_release
        and not base_version(entry.since) <= version < base_version(entry.gone_in)
    ]


def _missing_by_source(backend: Path, vllm_root: Path) -> list[str]:
    tree = SourceTree(vllm_root)
    sources = (path.read_bytes() for path in sorted(backend.rglob("*.py")))
    imports = (pair for source in sources for pair in imports_from("vllm", source))
    return list(dict.fromkeys(filter(None, starmap(tree.missing, imports))))

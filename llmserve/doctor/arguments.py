"""Finds the keys and values of a `model.json` that its engine would refuse."""

import difflib
import pkgutil
from collections.abc import Collection, Iterable, Iterator

from llmserve.doctor.findings import Finding
from llmserve.doctor.machine import Package
from llmserve.doctor.source_tree import SourceTree
from llmserve.doctor.vllm_table import NEWEST_IN_TABLE, vllm_arguments
from llmserve.repository.releases import base_version
from llmserve.worker.engine_table import ENGINES
from llmserve.worker.spec import LoadError, ModelSpec, with_guidance

_RENAMED = {
    "disable_log_requests": "enable_log_requests",
    "guided_decoding_backend": "structured_outputs_config",
}


def unknown_keys(keys: Iterable[str], engine: str, vllm: Package | None) -> Iterator[Finding]:
    is_certain = True
    if (entry := ENGINES.get(engine)) and entry.options:
        reader, known = f"the {engine} engine", entry.option_names()
    else:
        reader = f"vLLM {vllm.version}" if vllm else "vLLM"
        known = _from_source(vllm) or _from_table(vllm)
        if vllm and not vllm.root:
            is_certain = base_version(vllm.version)[:2] <= NEWEST_IN_TABLE
    for key in keys:
        if key not in known:
            message = f"{reader} cannot honour '{key}' in model.json: {_advice(key, known)}"
            yield Finding(message, is_certain)


def refused_arguments(spec: ModelSpec, engine: str, vllm: Package | None) -> Iterator[Finding]:
    """Reports what one of llmserve's own engines would refuse, by that engine's own rules."""
    if unknown := list(unknown_keys(spec.arguments, engine, vllm)):
        yield from unknown
        return
    try:
        if (entry := ENGINES.get(engine)) and entry.options:
            spec.parse(engine, pkgutil.resolve_name(f"llmserve.worker.engines.{entry.options}"))
        else:
            with_guidance(spec.arguments)
    except LoadError as error:
        yield Finding(str(error))


def _advice(key: str, known: Collection[str]) -> str:
    if _RENAMED.get(key) in known:
        return f"it gave way to '{_RENAMED[key]}'"
    close = difflib.get_close_matches(key.lower().replace("-", "_"), known, n=1, cutoff=0.75)
    return f"did you mean '{close[0]}'?" if close else "remove it"


def _from_source(vllm: Package | None) -> set[str]:
    if not (vllm and vllm.root):
        return set()
    return SourceTree(vllm.root).fields("vllm.engine.arg_utils", "AsyncEngineArgs")


def _from_table(vllm: Package | None) -> set[str]:
    """Returns the keys that this vLLM release takes, or those of all releases if it is unknown."""
    known = vllm_arguments().items()
    return {name for name, argument in known if not vllm or argument.is_in(vllm.version)}

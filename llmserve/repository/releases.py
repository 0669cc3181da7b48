"""Lists what each of NVIDIA's Triton images holds, from the server's compatibility page."""

import re
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from llmserve.errors import RepositoryError


class Release(NamedTuple):
    vllm: str
    tensorrt_llm: str | None


RELEASES = {
    "24.12": Release("0.5.5", "0.16.0"),
    "25.01": Release("0.6.3", "0.17.0"),
    "25.02": Release("0.7.0", "0.17.0"),
    "25.03": Release("0.7.3", "0.18.0"),
    "25.04": Release("0.8.1", "0.18.2"),
    "25.05": Release("0.8.4", "0.19.0"),
    "25.06": Release("0.9.0", "0.20.0"),
    "25.07": Release("0.9.0", "0.20.0"),
    "25.08": Release("0.9.2", "0.21.0"),
    "25.09": Release("0.10.1", "1.0.0"),
    "25.10": Release("0.10.2", "1.0.0"),
    "25.11": Release("0.11.0", "1.0.3"),
    "25.12": Release("0.11.1", "1.1.0"),
    "26.01": Release("0.13.0", "1.1.0"),
    "26.02": Release("0.15.1", "1.1.0"),
    "26.03": Release("0.17.1", "1.2.0"),
    "26.04": Release("0.19.0", "1.2.1"),
    "26.05": Release("0.19.0", "1.2.1"),
    "26.06": Release("0.22.1", "1.2.1"),
    "26.07": Release("0.24.0", "1.2.1"),
    "26.08": Release("0.27.1", None),
}
LAST_STABLE_WITH_ENGINES = "1.2.1"
USE_OWN_ENGINE = "package the checkpoint with --backend llmserve"
NO_LLM_API_ADAPTERS = (
    f"TensorRT-LLM's own LLM API model takes adapters only after release 1.2.1: {USE_OWN_ENGINE}"
)


def checked_release(given: str) -> str:
    if not re.fullmatch(r"\d\d\.(0[1-9]|1[0-2])", given):
        raise RepositoryError(f"{given!r} is not a Triton release, which looks like 25.09")
    return given


def base_version(given: str) -> tuple[int, ...]:
    """Returns a version's three numbers, without a suffix such as `rc1` or `+092c4842.nv26.7`."""
    try:
        return (*Version(given).release, 0, 0)[:3]
    except InvalidVersion as error:
        raise RepositoryError(f"{given!r} is not a version, which looks like 0.11.2") from error


def has_engines(tensorrt_llm: str) -> bool:
    """Tells whether this version can build and run engines. 1.3.0rc20 is the last that can."""
    return base_version(tensorrt_llm) < (1, 3) or Version(tensorrt_llm) <= Version("1.3.0rc20")

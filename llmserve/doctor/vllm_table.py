"""Reads the table of vLLM's engine arguments, which spares importing or even having vLLM."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from llmserve.repository.releases import base_version

NEWEST_IN_TABLE = (0, 35)


class Argument(NamedTuple):
    kind: str
    """This is `switch`, `number`, `numbers`, `text`, `list` (of texts) or `json`. It is `-` if
    only old releases have the argument."""
    since: str
    gone: str | None = None

    def is_in(self, release: str) -> bool:
        version = base_version(release)
        is_gone = self.gone and base_version(self.gone) <= version
        return base_version(self.since) <= version and not is_gone


@cache
def vllm_arguments() -> dict[str, Argument]:
    lines = Path(__file__).with_name("vllm_arguments.txt").read_text().splitlines()
    rows = (line.split() for line in lines if not line.startswith("#"))
    return {name: Argument(*rest) for name, *rest in rows}

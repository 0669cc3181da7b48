"""Prometheus's text format: reading it, and merging several sources into one. No I/O.

Sample lines pass through untouched. prometheus-client's parser would rename Triton's counters,
which lack the `_total` suffix, and so break every dashboard made for Triton.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

_NAME = r"[a-zA-Z_:][a-zA-Z0-9_:]*"
_LABEL = r'([a-zA-Z_][a-zA-Z0-9_]*)="((?:[^"\\]|\\.)*)"'
_COMMENT = re.compile(rf"# (HELP|TYPE) ({_NAME})(?: (.*))?")
_SAMPLE = re.compile(
    rf"(?P<name>{_NAME})(?:\{{(?P<labels>(?:{_LABEL},?)*)\}})? (?P<value>\S+)( -?\d+)?"
)
_LABELS = re.compile(_LABEL)
_SUFFIXES = {"histogram": ("_bucket", "_sum", "_count"), "summary": ("_sum", "_count")}


class Series(NamedTuple):
    name: str
    labels: frozenset[tuple[str, str]]

    @property
    def model(self) -> tuple[str | None, str | None]:
        labels = dict(self.labels)
        return labels.get("model"), labels.get("version")


@dataclass
class Family:
    name: str
    type: str = "untyped"
    help: str | None = None
    lines: dict[Series, str] = field(default_factory=dict)


def parse(text: str) -> list[Family]:
    """Raises `ValueError` for anything that Prometheus would reject the whole scrape for."""
    families: dict[str, Family] = {}
    current = Family("")
    for line in text.split("\n"):
        if comment := _COMMENT.fullmatch(line):
            keyword, name, value = comment.groups("")
            current = families.setdefault(name, Family(name))
            if keyword == "HELP":
                current.help = value
            elif value in ("counter", "gauge", "untyped", *_SUFFIXES):
                current.type = value
            else:
                raise ValueError(f"unknown metric type in {line!r}")
        elif sample := _SAMPLE.fullmatch(line):
            name = sample["name"]
            float(sample["value"])
            suffixes = ("", *_SUFFIXES.get(current.type, ()))
            if name not in (current.name + suffix for suffix in suffixes):
                current = families.setdefault(name, Family(name))
            labels = frozenset(_LABELS.findall(sample["labels"] or ""))
            current.lines[Series(name, labels)] = line
        elif line.strip() and not line.startswith("#"):
            raise ValueError(f"not a sample: {line[:80]!r}")
    return list(families.values())


def merge(*sources: Iterable[Family]) -> str:
    """One block per family, best source first.

    Two sources that report a family for the same model and version are counting the same events,
    under different labels. Only the first is kept, or every `sum()` would double.
    """
    merged: dict[str, Family] = {}
    for source in sources:
        counted = {(name, s.model) for name, family in merged.items() for s in family.lines}
        for family in source:
            kept = merged.setdefault(family.name, Family(family.name, family.type, family.help))
            if kept.type == family.type:
                for series, line in family.lines.items():
                    if (family.name, series.model) not in counted:
                        kept.lines.setdefault(series, line)
    return "".join(f"{line}\n" for family in merged.values() for line in _block(family))


def _block(family: Family) -> Iterator[str]:
    if family.help is not None:
        yield f"# HELP {family.name} {family.help}"
    yield f"# TYPE {family.name} {family.type}"
    yield from family.lines.values()

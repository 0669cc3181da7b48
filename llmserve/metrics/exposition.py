"""Parses Prometheus's text format, and merges several sources into one exposition.

Sample lines pass through untouched. prometheus-client's parser would rename Triton's counters,
which lack the `_total` suffix, and so break every dashboard made for Triton.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

_NAME = r"[a-zA-Z_:][a-zA-Z0-9_:]*"
_LABEL = r'([a-zA-Z_][a-zA-Z0-9_]*)="((?:[^"\\]|\\.)*)"'
_COMMENT = re.compile(rf"# (HELP|TYPE) ({_NAME})(?: (.*))?")
_SAMPLE = re.compile(
    rf"(?P<name>{_NAME})(?:\{{(?P<labels>(?:{_LABEL},?)*)\}})? (?P<value>\S+)( -?\d+)?"
)
_LABELS = re.compile(_LABEL)
_IDENTITY_LABELS = ("model", "version", "replica", "worker")
_SUFFIXES = {"histogram": ("_bucket", "_sum", "_count"), "summary": ("_sum", "_count")}


class Series(NamedTuple):
    name: str
    labels: frozenset[tuple[str, str]]

    @property
    def model(self) -> tuple[str | None, ...] | None:
        labels = dict(self.labels)
        return tuple(map(labels.get, _IDENTITY_LABELS)) if "model" in labels else None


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
            labels = _labels_in(sample["labels"] or "")
            current.lines[Series(name, labels)] = line
        elif line.strip() and not line.startswith("#"):
            raise ValueError(f"not a sample: {line[:80]!r}")
    return list(families.values())


def _labels_in(text: str) -> frozenset[tuple[str, str]]:
    pairs = _LABELS.findall(text)
    if len(dict(pairs)) < len(pairs):
        raise ValueError(f"a label is repeated in {text[:80]!r}")
    if "\\" in text:
        pairs = [(name, re.sub(r"\\(.)", _unescaped, value)) for name, value in pairs]
    return frozenset(pairs)


def _unescaped(escape: re.Match[str]) -> str:
    return "\n" if escape[1] == "n" else escape[1]


def with_labels(families: list[Family], labels: Callable[[Series], Mapping[str, str]]) -> None:
    """Adds labels to each series in place. A label that it already has is left as it is."""
    for family in families:
        lines, family.lines = family.lines, {}
        for series, line in lines.items():
            own = dict(series.labels)
            if more := [(name, value) for name, value in labels(series).items() if name not in own]:
                added = ",".join(f'{name}="{_escaped(value)}"' for name, value in more)
                rest = line.removeprefix(series.name).removeprefix("{}")
                rest = f",{rest[1:]}" if rest.startswith("{") else f"}}{rest}"
                line = f"{series.name}{{{added}{rest}"
            family.lines[Series(series.name, series.labels.union(more))] = line


def _escaped(value: str) -> str:
    return value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


def merge(*sources: Iterable[Family]) -> str:
    """Returns the text of one block per family. Earlier sources take precedence.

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
                    if not series.model or (family.name, series.model) not in counted:
                        kept.lines.setdefault(series, line)
    return "".join(f"{line}\n" for family in merged.values() for line in _block(family))


def _block(family: Family) -> Iterator[str]:
    if family.help is not None:
        yield f"# HELP {family.name} {family.help}"
    yield f"# TYPE {family.name} {family.type}"
    yield from family.lines.values()

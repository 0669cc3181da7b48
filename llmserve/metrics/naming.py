"""Matches vLLM's `model_name` label with Triton's `model` and `version` labels.

Every `vllm:*` series is given both names, so that dashboards made for either find it, and so that
`merge` can tell which of Triton's copies count the same events.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from llmserve.metrics.exposition import Family, Series, with_labels

Names = Mapping[str, str]
"""Maps each Triton model, as NAME or NAME:VERSION, to vLLM's name for it."""

_Model = tuple[str, str]


def reconcile(vllm: list[Family], triton: list[Family], given: Names) -> dict[str, list[str]]:
    """Labels both lists in place. Returns each ambiguous `model_name` with its candidates."""
    bridge = [family for family in triton if family.name.startswith("vllm:")]
    known, bridged = _models_in(triton), _models_in(bridge)
    unlabelled = {
        labels["model_name"]
        for labels in _labels_in(vllm)
        if "model_name" in labels and "model" not in labels
    }

    def name_of(model: _Model) -> str | None:
        return given.get(":".join(model)) or given.get(model[0])

    candidates: dict[str, list[_Model]] = defaultdict(list)
    for model in sorted(known):
        candidates[name_of(model) or model[0]].append(model)
    unclaimed = sorted(m for m in bridged or known if not name_of(m) and m[0] not in unlabelled)
    unmatched = unlabelled - candidates.keys()
    candidates.update(dict.fromkeys(unmatched, unclaimed))
    ambiguous = {
        name: candidates[name]
        for name in unlabelled
        if len(candidates[name]) != 1 or (name in unmatched and len(unmatched) > 1)
    }

    def tritons_labels(series: Series) -> dict[str, str]:
        name = dict(series.labels).get("model_name", "")
        if name not in unlabelled or name in ambiguous:
            return {}
        return dict(zip(("model", "version"), candidates[name][0], strict=True))

    def vllms_label(series: Series) -> dict[str, str]:
        model = _model_of(series)
        return {"model_name": name_of(model) or model[0]} if model else {}

    _drop(bridge, {f.name for f in vllm}, set().union(*ambiguous.values()))
    with_labels(vllm, tritons_labels)
    with_labels(bridge, vllms_label)
    # While Triton lists no model, as when it is down, no name counts as ambiguous.
    return {name: [":".join(m) for m in found] for name, found in ambiguous.items() if known}


def _drop(bridge: list[Family], families: set[str], models: set[_Model]) -> None:
    """Drops Triton's possible copies of vLLM's series, so that sums stay right."""
    for family in bridge:
        if family.name in families:
            family.lines = {s: x for s, x in family.lines.items() if _model_of(s) not in models}


def _model_of(series: Series) -> _Model | None:
    labels = dict(series.labels)
    return (labels["model"], labels.get("version", "")) if "model" in labels else None


def _models_in(families: Sequence[Family]) -> set[_Model]:
    return {model for family in families for model in map(_model_of, family.lines) if model}


def _labels_in(families: Sequence[Family]) -> Iterable[dict[str, str]]:
    return (dict(series.labels) for family in families for series in family.lines)

"""Holds what the core model, ensemble and BLS model of `inflight_batcher_llm` have in common."""

import json
import re
from abc import ABC
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

from llmserve.backends.contract import Contract, Values
from llmserve.backends.tensorrt_llm.adapters import Adapter
from llmserve.backends.text import seed_for
from llmserve.protocol.card import Feature
from llmserve.protocol.errors import Unsupported
from llmserve.protocol.tasks import Generate, Guide, Sampling, Task

_MAX_TOP_K = 1024
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_REGEX_SYNTAX = re.compile(r"[\\^$.|?*+()\[\]{}]")


@dataclass(frozen=True)
class InflightBatcher(Contract, ABC):
    engine: ClassVar = "TensorRT-LLM"
    needs_context_length: ClassVar = True

    loras: dict[str, Adapter] = field(default_factory=dict)

    @property
    def features(self) -> frozenset[Feature]:
        optional = self._features_by_tensor(**{name: name for name in _PENALTIES})
        return optional | {"temperature", "top_p", "top_k", "seed", "min_tokens", "tools"}

    def guided_variants(self) -> Iterator[Self]:
        if self.signature.takes("guided_decoding_guide"):
            yield self

    def with_adapters(self) -> Self:
        folders = super().with_adapters().adapters
        loras = {name: Adapter.read(path, self.signature) for name, path in folders.items()}
        return replace(self, loras=loras)

    def retry(self, task: Task, error: str) -> Values | None:
        """Returns an adapter's weights if the engine lacks them: at first, or once evicted."""
        if task.adapter and "not found in cache" in error:
            return self.loras[task.adapter].inputs
        return None

    def _shared_inputs(self, task: Generate) -> Values:
        sampling, seed = task.sampling, seed_for(task.sampling)
        kind, guide = _guide_inputs(task.guide) if task.guide else (None, None)
        return {
            **{name: getattr(sampling, name) for name in _PENALTIES},
            # The second of each pair is its name up to release 0.19.
            **dict.fromkeys(["seed", "random_seed"], seed),
            **dict.fromkeys(["min_tokens", "min_length"], sampling.min_tokens or None),
            "exclude_input_in_output": True,
            "guided_decoding_guide_type": kind,
            "guided_decoding_guide": guide,
            "lora_task_id": self.loras[task.adapter].task_id if task.adapter else None,
        }


def sampling_inputs(sampling: Sampling) -> tuple[float, int | None, float | None]:
    """Returns the temperature, `top_k` and `top_p`. With neither, TensorRT-LLM is greedy."""
    if sampling.greedy:
        return 1.0, 1, None
    if sampling.top_k > _MAX_TOP_K:
        raise Unsupported("top_k", f"TensorRT-LLM takes at most {_MAX_TOP_K}")
    return sampling.temperature, sampling.top_k if sampling.top_k > 0 else None, sampling.top_p


def _guide_inputs(guide: Guide) -> tuple[str, str]:
    """Returns a guide's type and source. The engine has no type for a choice, so it is a regex."""
    if guide.kind == "choice":
        choices = (_REGEX_SYNTAX.sub(r"\\\g<0>", choice) for choice in json.loads(guide.source))
        return "regex", f"({'|'.join(choices)})"
    kinds = {"json": "json_schema", "regex": "regex", "grammar": "ebnf_grammar"}
    return kinds[guide.kind], guide.source

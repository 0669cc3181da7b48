"""What the core model and the text models around it have in common."""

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

_HIGHEST_TOP_K = 1024
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_REGEX_SYNTAX = re.compile(r"[\\^$.|?*+()\[\]{}]")


@dataclass(frozen=True)
class EngineContract(Contract, ABC):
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

    def with_adapters_read(self) -> Self:
        return replace(self, loras={name: Adapter.read(at) for name, at in self.adapters.items()})

    def retry(self, task: Task, error: str) -> Values | None:
        """Weights are sent only when the engine lacks them: at first, or once evicted."""
        if not (task.adapter and "not found in cache" in error):
            return None
        adapter = self.loras[task.adapter]
        return {"lora_weights": adapter.weights, "lora_config": adapter.config}

    def _shared_inputs(self, task: Generate) -> Values:
        sampling, seed = task.sampling, seed_for(task.sampling)
        kind, guide = _spell(task.guide) if task.guide else (None, None)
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


def temperature_k_p(sampling: Sampling) -> tuple[float, int | None, float | None]:
    """With neither `top_k` nor `top_p`, TensorRT-LLM is greedy whatever the temperature."""
    if sampling.greedy:
        return 1.0, 1, None
    if sampling.top_k > _HIGHEST_TOP_K:
        raise Unsupported("top_k", f"TensorRT-LLM takes at most {_HIGHEST_TOP_K}")
    return sampling.temperature, sampling.top_k if sampling.top_k > 0 else None, sampling.top_p


def _spell(guide: Guide) -> tuple[str, str]:
    """The engine ignores a type that it does not know, and has none for a choice."""
    if guide.kind == "choice":
        choices = (_REGEX_SYNTAX.sub(r"\\\g<0>", choice) for choice in json.loads(guide.source))
        return "regex", f"({'|'.join(choices)})"
    kinds = {"json": "json_schema", "regex": "regex", "grammar": "ebnf_grammar"}
    return kinds[guide.kind], guide.source

from dataclasses import dataclass
from typing import Any


@dataclass(slots=True, kw_only=True)
class GuidedDecodingParams:
    grammar: str | None = None


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    end_id: int | None = None
    max_tokens: int = 32
    ignore_eos: bool = False
    detokenize: bool = True
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int | None = None
    embedding_bias: Any = None
    logits_processor: Any = None
    guided_decoding: GuidedDecodingParams | None = None
    logprobs: int | None = None
    return_generation_logits: bool = False

    def __post_init__(self):
        if (self.top_k or 0) < 0:  # Trap: vLLM takes -1 for no limit.
            raise ValueError(f"top_k is {self.top_k}, which is below 0")

    @property
    def is_greedy(self):
        is_unset = (self.temperature, self.top_k, self.top_p) == (None, None, None)  # Trap.
        return is_unset or self.temperature == 0 or self.top_k == 1 or self.top_p == 0

"""Defines the request fields that several routes share."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field, field_validator

from llmserve.api.openai.formats import ConstrainedBody
from llmserve.api.parsing import Integer, RequestObject
from llmserve.inference.job import GenerationOptions
from llmserve.inference.token_filters import (
    MAX_ALLOWED_TOKENS,
    MAX_BAD_WORDS,
    MAX_STOP_TOKENS,
    TokenFilters,
)
from llmserve.protocol.errors import Unsupported
from llmserve.protocol.tasks import SAMPLING_RANGES, Sampling


def _in_range(name: str) -> Any:
    low, high = SAMPLING_RANGES[name]
    return Field(ge=low, le=high)


def _not_zero(count: int) -> int:
    if count == 0:
        raise ValueError("expected a number of tokens, or -1 for as many as fit")
    return count


Truncation = Annotated[Integer, Field(ge=-1), AfterValidator(_not_zero)]
# As in vLLM, -1 means no limit.
ThinkingBudget = Annotated[
    Annotated[Integer, Field(ge=-1)] | None, AfterValidator(lambda n: None if n == -1 else n)
]
Probability = Annotated[float, _in_range("top_p")]
Temperature = Annotated[float, _in_range("temperature")]
Priority = Annotated[Integer, Field(ge=-(2**63), lt=2**63)]
CacheSalt = Annotated[str, Field(min_length=1, max_length=1024)]
_Stop = Annotated[str, Field(max_length=1024)]
# More entries than this crash vLLM's GPU worker, which checks too late.
_Biases = Annotated[dict[str, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_NON_EMPTY = Field(min_length=1, fail_fast=True)
_Tokens = Annotated[list[int], _NON_EMPTY]
Prompts = str | _Tokens | Annotated[list[str], _NON_EMPTY] | Annotated[list[_Tokens], _NON_EMPTY]

# These are OpenAI's bookkeeping fields, and its hints about cost or speed.
_CACHE_HINTS = {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
IGNORED_FIELDS = frozenset({"metadata", "safety_identifier", "service_tier", "user", *_CACHE_HINTS})
# Clients that are generated from vLLM's schema send its fields with their default values.
VLLM_DEFAULTS: dict[str, tuple[Any, ...]] = {
    "mm_payload": ("tensors",),
    "return_token_offsets": (False,),
    "return_tokens_as_token_ids": (False,),
    "return_weight_versions": (False,),
    "routed_experts_prompt_start": (0,),
    "spaces_between_special_tokens": (True, False),  # vLLM's own fast tokenizers add none either.
    "use_beam_search": (False,),
}


def as_batch(prompts: Any) -> list[str | list[int]]:
    is_one = isinstance(prompts, str) or isinstance(prompts[0], int)
    return [prompts] if is_one else prompts


class StreamOptions(RequestObject):
    no_op_values: ClassVar = {"include_obfuscation": (False,)}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(ConstrainedBody):
    ignored_fields: ClassVar = IGNORED_FIELDS
    no_op_values: ClassVar = VLLM_DEFAULTS | {"truncation_side": ("left",)}

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[Integer, Field(ge=1, le=128)] = 1
    stop: _Stop | Annotated[list[_Stop], Field(max_length=64)] = ""

    temperature: Temperature | None = None
    top_p: Probability | None = None
    presence_penalty: Annotated[float, _in_range("presence_penalty")] | None = None
    frequency_penalty: Annotated[float, _in_range("frequency_penalty")] | None = None
    logit_bias: _Biases | None = None
    seed: Annotated[Integer, Field(ge=-(2**63), le=2**63)] | None = None
    # The remaining fields are vLLM's extensions.
    top_k: Annotated[Integer, _in_range("top_k")] | None = None
    min_p: Annotated[float, _in_range("min_p")] | None = None
    repetition_penalty: Annotated[float, _in_range("repetition_penalty")] | None = None
    min_tokens: Annotated[Integer, Field(ge=0)] | None = None
    ignore_eos: bool | None = None
    priority: Priority = 0
    cache_salt: CacheSalt | None = None
    stop_token_ids: Annotated[list[Integer], Field(max_length=MAX_STOP_TOKENS)] | None = None
    allowed_token_ids: (
        Annotated[list[Integer], Field(min_length=1, max_length=MAX_ALLOWED_TOKENS)] | None
    ) = None
    bad_words: Annotated[list[_Stop], Field(max_length=MAX_BAD_WORDS)] | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Truncation | None = None
    prompt_logprobs: Annotated[Integer, Field(ge=0, le=20)] | None = None
    return_token_ids: bool = False

    @property
    def has_continuous_usage(self) -> bool:
        return self.stream and self.stream_options.continuous_usage_stats

    @property
    def reports_tokens(self) -> bool:
        is_scored = self.prompt_logprobs is not None
        return self.return_token_ids or is_scored or self.has_continuous_usage

    @field_validator("logit_bias")
    @classmethod
    def _keys_are_token_ids(cls, bias: dict[str, float]) -> dict[str, float]:
        if not all(key.isascii() and key.isdigit() and len(key) < 10 for key in bias):
            raise ValueError("its keys must be token ids")
        return bias

    def options(self, **route_options: Any) -> GenerationOptions:
        if self.stream and self.prompt_logprobs is not None:
            raise Unsupported("prompt_logprobs", "it cannot be combined with 'stream'")
        names = self.model_fields_set.intersection(Sampling.__struct_fields__)
        sampling = {name: getattr(self, name) for name in names}
        if self.logit_bias is not None:
            sampling["logit_bias"] = {int(t): bias for t, bias in self.logit_bias.items()} or None
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return GenerationOptions(
            sampling,
            self.n,
            stops=list(filter(None, stops)),
            format=self.format(),
            priority=self.priority,
            cache_salt=self.cache_salt,
            filters=TokenFilters(
                self.stop_token_ids or (), self.allowed_token_ids or (), self.bad_words or ()
            ),
            prompt_logprobs=self.prompt_logprobs,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            add_special_tokens=self.add_special_tokens,
            skip_special_tokens=self.skip_special_tokens,
            include_stop=self.include_stop_str_in_output,
            return_token_ids=self.return_token_ids,
            reports_tokens=self.reports_tokens,
            **route_options,
        )

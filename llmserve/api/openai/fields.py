"""Defines the request fields that several routes share."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from llmserve.api.openai.formats import ConstrainedBody
from llmserve.api.parsing import Integer, RequestObject
from llmserve.inference.job import GenerationOptions
from llmserve.protocol.tasks import SAMPLING_RANGES, Sampling


def _in_range(name: str) -> Any:
    low, high = SAMPLING_RANGES[name]
    return Field(ge=low, le=high)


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


def as_batch(prompts: Any) -> list[str | list[int]]:
    is_one = isinstance(prompts, str) or isinstance(prompts[0], int)
    return [prompts] if is_one else prompts


class StreamOptions(RequestObject):
    no_op_values: ClassVar = {"include_obfuscation": (False,)}

    include_usage: bool = False


class GenerationBody(ConstrainedBody):
    ignored_fields: ClassVar = IGNORED_FIELDS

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

    @field_validator("logit_bias")
    @classmethod
    def _keys_are_token_ids(cls, bias: dict[str, float]) -> dict[str, float]:
        if not all(key.isascii() and key.isdigit() and len(key) < 10 for key in bias):
            raise ValueError("its keys must be token ids")
        return bias

    def options(self, **route_options: Any) -> GenerationOptions:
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
            **route_options,
        )

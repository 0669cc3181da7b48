"""Runs tasks on an `LLM`, and turns its outputs and errors into deltas."""

import contextlib
from collections.abc import AsyncGenerator, Iterator, Mapping
from typing import Any

import torch
from tensorrt_llm import LLM
from tensorrt_llm.executor import LoRARequest, RequestError
from tensorrt_llm.sampling_params import SamplingParams

from llmserve.logs import log
from llmserve.protocol.card import ModelCard
from llmserve.protocol.delta import GRAMMAR_FAILED, Cancel, Delta, Emit, Logprobs, Prefill, failed
from llmserve.protocol.errors import ENGINE_STOPPED
from llmserve.protocol.tasks import Generate
from llmserve.worker.engines.base import start_generator
from llmserve.worker.engines.conversions import from_ranked, salt_digest
from llmserve.worker.engines.tensorrt_llm.logprobs import from_logits
from llmserve.worker.engines.tensorrt_llm.sampling import sampling_params

_GREEDY_ONLY = "This model decodes only greedily. Set 'temperature' to 0."
_NO_ROOM = "The prompt is longer than the engine's KV cache can hold."


class TensorRtLlmEngine:
    def __init__(self, llm: LLM, card: ModelCard, adapters: Mapping[str, LoRARequest]) -> None:
        self.card = card
        self.llm = llm
        self.is_greedy_only = False
        self._adapters = adapters
        self._end_token = card.end_tokens[0]
        self._is_broken = False

    @property
    def healthy(self) -> bool:
        return not self._is_broken and self.llm._check_health()  # `trtllm-serve` asks this too.

    def start(self, task: Generate, emit: Emit) -> Cancel:
        return start_generator(self._deltas(task), emit)

    def close(self) -> None:
        self.llm.shutdown()

    async def _deltas(self, task: Generate) -> AsyncGenerator[Delta]:
        if self.is_greedy_only and not task.sampling.greedy:
            yield failed("invalid", _GREEDY_ONLY, "temperature")
            return
        try:
            with self._submit(task, task.prompt, sampling_params(task, self._end_token)) as result:
                sent = 0
                async for _ in result:
                    delta = await self._delta(task, result, sent)
                    yield delta
                    if delta.is_last:
                        return
                    sent += len(delta.tokens)
        except RequestError as error:
            yield await self._failure(error)
        except Exception:
            if self.healthy:
                raise
            log.exception("%s: TensorRT-LLM has shut down", self.card.names[0])
            yield failed("unavailable", ENGINE_STOPPED)

    @contextlib.contextmanager
    def _submit(self, task: Generate, prompt: list[int], params: SamplingParams) -> Iterator[Any]:
        """Starts a request, and aborts it if the block ends before the request does."""
        result = self.llm.generate_async(
            prompt,
            params,
            lora_request=self._adapters[task.adapter] if task.adapter else None,
            streaming=params.max_tokens > 1,
            cache_salt=task.cache_salt and salt_digest(task.cache_salt),
        )
        try:
            yield result
        finally:
            if not result.finished and self.healthy:
                result.abort()

    async def _delta(self, task: Generate, result: Any, sent: int) -> Delta:
        (output,) = result.outputs
        if output.finish_reason not in (None, "stop", "length"):
            return failed(
                "failed", f"TensorRT-LLM ended the request with '{output.finish_reason}'."
            )
        tokens = output.token_ids[sent:]
        if output.finish_reason == "stop" and self._end_token not in tokens:
            tokens.append(self._end_token)  # The C++ sampler leaves it out.
        delta = _up_to_the_end(
            tokens, task.max_tokens - sent, task.stop_tokens(self.card.end_tokens)
        )
        delta.finish = delta.finish or output.finish_reason
        if task.logprobs is not None or task.logprob_token_ids:
            positions = enumerate(delta.tokens, sent)
            delta.logprobs = [await self._logprobs(task, output, *each) for each in positions]
        if not sent:
            delta.prefill = Prefill(len(task.prompt), cached_tokens=result.cached_tokens)
        return delta

    async def _logprobs(self, task: Generate, output: Any, position: int, token: int) -> Logprobs:
        reported = output.logprobs or ()
        if position < len(reported) and token in reported[position]:
            return from_ranked(reported[position], token, task.logprobs)
        if output.generation_logits is not None:
            return from_logits(output.generation_logits[position], token, task)
        logits = await self._next_logits(task, task.prompt + output.token_ids[:position])
        return from_logits(logits, token, task)

    async def _next_logits(self, task: Generate, prompt: list[int]) -> torch.Tensor:
        """Runs a request of its own, for which the prefix cache holds nearly all of the prompt."""
        with self._submit(task, prompt, self._one_token(return_generation_logits=True)) as result:
            await result
        logits: torch.Tensor = result.outputs[0].generation_logits[0]
        return logits

    async def _failure(self, error: RequestError) -> Delta:
        if "Guided decoding error" in str(error):
            return failed("invalid", GRAMMAR_FAILED)
        if "default_max_tokens" in str(error):
            return failed("too_long", _NO_ROOM)
        log.error("%s: TensorRT-LLM failed a request: %s", self.card.names[0], error)
        # After a CUDA error, TensorRT-LLM fails every request and still calls itself healthy.
        try:
            await self.llm.generate_async([self._end_token], self._one_token())
        except Exception:
            self._is_broken = True
            return failed("unavailable", ENGINE_STOPPED)
        return failed("failed", "The engine failed to generate.")

    def _one_token(self, **params: Any) -> SamplingParams:
        return SamplingParams(
            max_tokens=1,
            top_k=1,
            end_id=self._end_token,
            ignore_eos=True,
            detokenize=False,
            **params,
        )


def _up_to_the_end(tokens: list[int], room: int, stop_tokens: list[int]) -> Delta:
    """Drops the tokens after a stop token or the limit, which a speculative step can produce."""
    for count, token in enumerate(tokens, 1):
        if token in stop_tokens:
            return Delta(tokens[:count], "stop")
        if count == room:
            return Delta(tokens[:count], "length")
    return Delta(tokens)

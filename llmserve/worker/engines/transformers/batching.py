"""Generates text with transformers' continuous batching.

transformers schedules requests and pages the KV cache. Our sampler picks the tokens, because its
own has no per-request seed or grammar, and reports log probabilities after the temperature.
"""

import asyncio
import copy
import itertools
import math
from collections.abc import AsyncGenerator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil
import torch
from msgspec.structs import replace
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.generation.configuration_utils import ContinuousBatchingConfig
from transformers.generation.continuous_batching import cb_logits_processors as processors
from transformers.generation.continuous_batching.continuous_api import OutputRouter
from transformers.generation.logits_process import LogitsProcessorList

from llmserve.logs import log
from llmserve.protocol.card import NO_PREFIX_CACHE
from llmserve.protocol.delta import Cancel, Delta, Emit, Prefill, failed
from llmserve.protocol.tasks import Generate
from llmserve.tokenization.vocabulary import Vocabulary
from llmserve.worker.engines.base import start_generator
from llmserve.worker.engines.transformers.adapters import Adapters
from llmserve.worker.engines.transformers.options import Options
from llmserve.worker.engines.transformers.sampler import Sampler, score_prompt
from llmserve.worker.spec import LoadError

_PAGE_TOKENS = 32
# The cache holds one request of the full context, and this much for other requests.
_SPARE_CACHE_TOKENS = 4096

Step = list[tuple[str, Delta]]


@dataclass
class _Sequence:
    sampler: Sampler
    adapter: str | None
    deltas: asyncio.Queue[Delta]
    cached_tokens: int | None = None
    """This is set when the sequence first joins a batch."""


class BatchingEngine:
    def __init__(
        self, options: Options, adapters: Mapping[str, str], *, enable_lora: bool = False
    ) -> None:
        has_lora = enable_lora or bool(adapters)
        # Cached blocks are found by their tokens alone, whichever adapter computed them.
        if has_lora and options.enable_prefix_caching:
            raise LoadError(
                "the transformers engine cannot honour 'enable_prefix_caching' with adapters"
            )
        shares_prefixes = not has_lora and options.enable_prefix_caching is not False
        # Loading would leave this thread an idle OpenMP team. With more threads than cores,
        # libgomp makes the generating team sleep between operations, which costs it a third.
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        model = options.load_model(AutoModelForCausalLM)
        vocabulary_size = model.config.get_text_config().vocab_size
        self.card = options.card_for(model, adapters=tuple(adapters), max_logprobs=vocabulary_size)
        if not shares_prefixes:
            extensions = self.card.extensions | {NO_PREFIX_CACHE}
            self.card = replace(self.card, extensions=extensions)
        self._adapters = Adapters(model, adapters)
        self.adapter_store = self._adapters if has_lora else None
        if has_lora:
            self._adapters.hook_layers()
        self._vocabulary = Vocabulary(self.card)
        self._keys = map(str, itertools.count())
        self._live: dict[str, _Sequence] = {}

        # Batching never computes a prompt's logits, and may change the model's attention.
        weights = itertools.chain(model.parameters(), model.buffers())
        self._scorer = copy.deepcopy(model, {id(tensor): tensor for tensor in weights})
        self._scorer_thread = ThreadPoolExecutor(1)

        loop = asyncio.get_running_loop()

        def report(step: Step) -> None:
            loop.call_soon_threadsafe(self._deliver, step)

        self._manager = _batching_manager(model, options, self.card.context_length, shares_prefixes)
        self._manager.output_router = _FailureRouter(report)
        self._manager.logit_processor = _Hooks(self._live, self._adapters, report)
        self._manager.warmup()  # Allocates the cache, so that a failure to do so fails the load.
        _unblock_on_cancel(self._manager.batch_processor.scheduler)
        torch.set_num_threads(threads)
        self._manager.start()

    @property
    def healthy(self) -> bool:
        return bool(self._manager.is_running())

    def start(self, task: Generate, emit: Emit) -> Cancel:
        return start_generator(self._deltas(task), emit)

    def cache_usage(self) -> float:
        return 1 - float(self._manager.batch_processor.cache.compute_free_capacity())

    def close(self) -> None:
        self._manager.stop(block=False, hard_stop=True)

    async def _deltas(self, task: Generate) -> AsyncGenerator[Delta]:
        prefill = Prefill(len(task.prompt))
        if task.prompt_logprobs:
            prefill = await asyncio.wrap_future(self._scorer_thread.submit(self._score, task))
        key = next(self._keys)
        # A large grammar takes seconds to compile, which must not stop the batch or the heartbeats.
        build = partial(Sampler, task, self._vocabulary)
        sampler = await asyncio.to_thread(build) if task.grammar else build()
        sequence = _Sequence(sampler, task.adapter, asyncio.Queue())
        self._live[key] = sequence
        delta = Delta([])
        try:
            self._manager.add_request(
                task.prompt,
                request_id=key,
                max_new_tokens=task.max_tokens,
                eos_token_id=task.stop_tokens(self.card.end_tokens),
            )
            delta = await sequence.deltas.get()
            delta.prefill = replace(prefill, cached_tokens=sequence.cached_tokens)
            yield delta
            while not delta.is_last:
                delta = await sequence.deltas.get()
                yield delta
        finally:
            del self._live[key]
            if not delta.finish:
                self._manager.cancel_request(key)

    def _score(self, task: Generate) -> Prefill:
        self._adapters.select([(task.adapter, len(task.prompt))])
        return score_prompt(self._scorer, task.prompt, task.logprobs or 0)

    def _deliver(self, step: Step) -> None:
        for key, delta in step:
            if sequence := self._live.get(key):
                sequence.deltas.put_nowait(delta)


class _Hooks(processors.ContinuousBatchingLogitsProcessorList):
    """Selects adapters and counts cache hits, as transformers shows it each batch in advance."""

    def __init__(
        self, live: dict[str, _Sequence], adapters: Adapters, report: Callable[[Step], None]
    ) -> None:
        super().__init__(LogitsProcessorList([_BatchSampler(live, report)]))
        self.tensors_required = 1
        self._live = live
        self._adapters = adapters

    def prepare_tensor_args(
        self, requests_in_batch: list[Any], arg_storage: torch.Tensor
    ) -> torch.Tensor:
        runs = []
        for request in requests_in_batch:
            sequence = self._live.get(request.state.request_id)
            runs.append((sequence.adapter if sequence else None, request.query_length))
            if sequence and sequence.cached_tokens is None:
                # The position is already past the tokens that this step will compute.
                sequence.cached_tokens = request.state.position_offset - request.query_length
        self._adapters.select(runs)
        return super().prepare_tensor_args(requests_in_batch, arg_storage)


class _BatchSampler(processors.ContinuousBatchingLogitsProcessor):
    """Runs on transformers' thread. Leaves one token possible per row, for its argmax to find."""

    def __init__(self, live: dict[str, _Sequence], report: Callable[[Step], None]) -> None:
        self.supported_kwargs = {}
        self.ignored_kwargs = ()
        self._live = live
        self._report = report
        self._rows: list[str] = []

    def fill_defaults(self, int32_tensor: torch.Tensor) -> None:
        int32_tensor.zero_()

    def prepare_tensor_args(self, requests_with_new_token: list[Any]) -> torch.Tensor:
        self._rows = [task.state.request_id for task in requests_with_new_token]
        return torch.zeros(len(self._rows), dtype=torch.int32)

    def __call__(self, scores: torch.Tensor, tensor_arg: torch.Tensor) -> torch.Tensor:
        step: Step = []
        for row, key in enumerate(self._rows):
            if sequence := self._live.get(key):
                try:
                    delta = sequence.sampler.next(scores[row])
                except Exception:  # Raised from here, it would end every request and the engine.
                    log.exception("Sampling failed")
                    delta = failed("failed", "The engine could not sample a token.")
                scores[row] = -math.inf
                scores[row, delta.tokens] = 0
                step.append((key, delta))
        self._report(step)
        return scores


class _FailureRouter(OutputRouter):
    """Tokens are reported as they are sampled, which leaves only transformers' own failures."""

    def __init__(self, report: Callable[[Step], None]) -> None:
        super().__init__()
        self._report = report

    def deliver(self, output: Any) -> None:
        if output.error is not None:
            log.error("A request failed: %s", output.error)
            self._report([(output.request_id, failed("failed", "The engine failed to generate."))])

    def deliver_batch(self, outputs: list[Any]) -> None:
        for output in outputs:
            self.deliver(output)


def _unblock_on_cancel(scheduler: Any) -> None:
    """Once its cache has filled, transformers admits nobody until a request finishes by itself.

    If the running ones are all cancelled instead, as by stop strings, it would wait for ever.
    """
    clear_cancelled = scheduler.clear_cancelled_requests

    def clear_and_unblock() -> Any:
        running = len(scheduler.active_requests)
        cancelled = clear_cancelled()
        if len(scheduler.active_requests) < running:
            scheduler.block_new_requests = False
        return cancelled

    scheduler.clear_cancelled_requests = clear_and_unblock


def _batching_manager(
    model: Any, options: Options, context_length: int, shares_prefixes: bool
) -> Any:
    cache_tokens = context_length + _SPARE_CACHE_TOKENS
    _check_cache_fits(model, cache_tokens)
    batching = ContinuousBatchingConfig(
        page_size=_PAGE_TOKENS,
        num_blocks=math.ceil(cache_tokens / _PAGE_TOKENS),
        max_batch_tokens=options.max_num_batched_tokens,
        max_requests_per_batch=min(options.max_num_seqs, options.max_num_batched_tokens),
        allow_block_sharing=shares_prefixes,
        # Our sampler is plain Python with state: it must run once per step, in step.
        use_async_batching=False,
        use_cuda_graph=False,
        auto_switch_to_flash=False,
    )
    greedy = GenerationConfig(do_sample=False, eos_token_id=-1)
    return model.init_continuous_batching(greedy, batching)


def _check_cache_fits(model: Any, tokens: int) -> None:
    """Linux would grant the memory, then kill the process for using it."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    needed = tokens * 2 * config.num_hidden_layers * heads * width * model.dtype.itemsize
    if needed > (free := psutil.virtual_memory().available):
        raise LoadError(
            f"the KV cache for this context needs {needed / 2**30:.1f} GiB and"
            f" {free / 2**30:.1f} GiB is free: lower it, as with --engine-arg max_model_len=8192"
        )

"""The engine for machines without vLLM: transformers' continuous batching, on the CPU.

transformers schedules requests and pages the KV cache. Our sampler picks the tokens, because its
own has no per-request seed or grammar, and reports log probabilities after the temperature.
"""

import asyncio
import itertools
import logging
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.generation.configuration_utils import ContinuousBatchingConfig
from transformers.generation.continuous_batching import cb_logits_processors as processors
from transformers.generation.continuous_batching.continuous_api import OutputRouter
from transformers.generation.logits_process import LogitsProcessorList

from llmserve.generation.delta import Cancel, Delta, Emit, failed
from llmserve.generation.request import Request
from llmserve.generation.vocabulary import Vocabulary
from llmserve.worker.engines.base import Engine, LoadError, ModelSpec
from llmserve.worker.engines.checkpoint import CheckpointOptions, Positive, make_card
from llmserve.worker.engines.sampler import Sampler
from llmserve.worker.engines.stats import Measured

log = logging.getLogger("llmserve")

_PAGE_TOKENS = 32
# The cache holds one request of the full context, and this much for its neighbours.
_SPARE_CACHE_TOKENS = 4096

Step = list[tuple[str, Delta]]


class Options(CheckpointOptions):
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is float32: most CPUs run a batch several times slower in half precision."""
    max_num_seqs: Positive = 64
    max_num_batched_tokens: Positive = 512
    enable_prefix_caching: bool = True
    override_generation_config: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)
    trust_remote_code: bool = False
    enforce_eager: bool = True
    """Either value is honoured: false only permits graph capture."""
    tensor_parallel_size: Literal[1] = 1


def load(spec: ModelSpec) -> Engine:
    engine = TransformersEngine(spec.parse("transformers", Options))
    return Measured(engine, engine.cache_usage)


class _Sequence(NamedTuple):
    sampler: Sampler
    emit: Emit


class TransformersEngine:
    def __init__(self, options: Options) -> None:
        tokenizer = options.load_tokenizer(
            AutoTokenizer, trust_remote_code=options.trust_remote_code
        )
        model = AutoModelForCausalLM.from_pretrained(
            options.model,
            revision=options.revision,
            dtype="float32" if options.dtype == "auto" else options.dtype,
            trust_remote_code=options.trust_remote_code,
        )
        config = model.config.get_text_config()
        self.card = make_card(
            engine="transformers",
            names=options.served_model_name,
            tokenizer=tokenizer,
            generation_config=options.read_generation_config() | options.override_generation_config,
            context_length=_context_length(options, config),
            vocab_size=config.vocab_size,
            features=["grammar", "logprobs", "logit_bias", "penalties"],
        )
        self._vocabulary = Vocabulary(self.card)
        self._keys = map(str, itertools.count())
        self._live: dict[str, _Sequence] = {}

        loop = asyncio.get_running_loop()

        def report(step: Step) -> None:
            loop.call_soon_threadsafe(self._deliver, step)

        self._manager = _batching_manager(model, options, self.card.context_length)
        self._manager.output_router = _FailureRouter(report)
        self._manager.logit_processor = _as_processor_list(_BatchSampler(self._live, report))
        self._manager.warmup()  # Allocates the cache, so that a failure to do so fails the load.
        self._manager.start()

    @property
    def healthy(self) -> bool:
        return bool(self._manager.is_running())

    def start(self, request: Request, emit: Emit) -> Cancel:
        key = next(self._keys)
        self._live[key] = _Sequence(Sampler(request, self.card.end_tokens, self._vocabulary), emit)
        self._manager.add_request(
            request.prompt,
            request_id=key,
            max_new_tokens=request.max_tokens,
            eos_token_id=[] if request.sampling.ignore_eos else self.card.end_tokens,
        )

        def cancel() -> None:
            if self._live.pop(key, None):
                self._manager.cancel_request(key)

        return cancel

    def cache_usage(self) -> float:
        return 1 - float(self._manager.batch_processor.cache.compute_free_capacity())

    def close(self) -> None:
        self._manager.stop(block=False, hard_stop=True)

    def _deliver(self, step: Step) -> None:
        for key, delta in step:
            if sequence := self._live.get(key):
                if delta.is_last:
                    del self._live[key]
                if delta.failure:
                    self._manager.cancel_request(key)
                sequence.emit(delta)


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
        self._rows = [request.state.request_id for request in requests_with_new_token]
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


def _as_processor_list(sampler: _BatchSampler) -> Any:
    processor_list = processors.ContinuousBatchingLogitsProcessorList(
        LogitsProcessorList([sampler])
    )
    processor_list.tensors_required = 1
    return processor_list


def _context_length(options: Options, config: Any) -> int:
    trained: int | None = getattr(config, "max_position_embeddings", None)
    length = options.max_model_len or trained
    if length is None:
        raise LoadError("config.json gives no context length: set max_model_len")
    if trained and length > trained:
        raise LoadError(f"max_model_len is {length}, but the model has only {trained} positions")
    return length


def _batching_manager(model: Any, options: Options, context_length: int) -> Any:
    cache_tokens = context_length + _SPARE_CACHE_TOKENS
    _check_cache_fits(model, cache_tokens)
    batching = ContinuousBatchingConfig(
        page_size=_PAGE_TOKENS,
        num_blocks=math.ceil(cache_tokens / _PAGE_TOKENS),
        max_batch_tokens=options.max_num_batched_tokens,
        max_requests_per_batch=min(options.max_num_seqs, options.max_num_batched_tokens),
        allow_block_sharing=options.enable_prefix_caching,
        # Our sampler is plain Python with state: it must run once per step, in step.
        use_async_batching=False,
        use_cuda_graph=False,
        auto_switch_to_flash=False,
    )
    return model.init_continuous_batching(
        GenerationConfig(do_sample=False, eos_token_id=-1), batching
    )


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

"""Loads a checkpoint into the LLM API, and proves what it honours before it serves.

TensorRT-LLM is imported late, because it starts MPI and CUDA with the variables of that moment.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from msgspec.structs import replace

from llmserve.logs import log
from llmserve.protocol.card import ALL_FEATURES, ModelCard
from llmserve.protocol.errors import ServingError
from llmserve.worker.checkpoint import make_card
from llmserve.worker.engines.base import Engine
from llmserve.worker.engines.stats import Measured
from llmserve.worker.engines.tensorrt_llm.adapters import adapter_folder, lora_config
from llmserve.worker.engines.tensorrt_llm.options import Options
from llmserve.worker.engines.tensorrt_llm.probes import Prober, proved_card
from llmserve.worker.engines.tensorrt_llm.ranks import leave_mpi_job, show_own_gpus
from llmserve.worker.engines.withdrawal import withdraw
from llmserve.worker.fast_tokenizer import as_fast
from llmserve.worker.spec import LoadError, ModelSpec

if TYPE_CHECKING:
    from llmserve.worker.engines.tensorrt_llm.engine import TensorRtLlmEngine

# TensorRT-LLM counts the prompt towards `min_tokens`. It scores a prompt's likeliest tokens in
# place of its actual ones, and skips those that are cached.
_FEATURES = ALL_FEATURES - {"min_tokens", "prompt_logprobs", "guide"}
_EXTENSIONS = frozenset({"stop_token_ids", "cache_salt"})
_MAX_LOGPROBS = 160  # They come from whole rows of logits, so this only matches the vllm engine.


async def load(spec: ModelSpec) -> Engine:
    engine = await load_unmeasured(spec)
    from llmserve.worker.engines.tensorrt_llm.kv_cache import CacheUsage

    return Measured(engine, CacheUsage(engine.llm))


async def load_unmeasured(spec: ModelSpec) -> "TensorRtLlmEngine":
    options = spec.parse("tensorrt-llm", Options)
    if options.read_json("modules.json"):  # sentence-transformers writes this.
        raise LoadError("the tensorrt-llm engine serves no embedding models: use --engine vllm")
    leave_mpi_job()
    show_own_gpus(options.model, spec.instance, options.world_size)
    tokenizer = options.load_tokenizer(
        transformers.AutoTokenizer, trust_remote_code=options.trust_remote_code
    )
    tokenizer = as_fast(tokenizer, options.tokenizer_file)  # Grammars need a fast one.
    folders = {name: adapter_folder(source) for name, source in spec.adapters.items()}
    engine = _start(options, _card(options, tokenizer, tuple(folders)), tokenizer, folders)
    try:
        await _prove(engine, Prober(engine, tokenizer))
    except BaseException:
        engine.close()
        raise
    return engine


def _card(options: Options, tokenizer: Any, adapters: tuple[str, ...]) -> ModelCard:
    config = options.read_json("config.json")
    config |= config.get("text_config") or {}
    card = make_card(
        options,
        engine="tensorrt-llm",
        names=options.served_model_name,
        tokenizer=tokenizer,
        generation_config=options.read_generation_config() | options.override_generation_config,
        context_length=options.context_length(config.get("max_position_embeddings")),
        vocab_size=config.get("vocab_size") or len(tokenizer),
        features=_FEATURES,
        extensions=_EXTENSIONS,
        adapters=adapters,
        max_logprobs=_MAX_LOGPROBS,
        on_gpu=True,
    )
    if not options.speculative_config:
        return card
    # No probe would show this, as it takes a second request in the batch.
    reason = "with speculation, TensorRT-LLM can take another request's logits for this one's"
    return replace(
        withdraw(card, ("logit_bias", "logprobs", "top_logprobs"), reason), max_logprobs=0
    )


def _start(
    options: Options, card: ModelCard, tokenizer: Any, folders: dict[str, Path]
) -> "TensorRtLlmEngine":
    arguments = options.llm_arguments() | {"max_seq_len": card.context_length}
    if folders:  # A CUDA graph would decode without the adapter.
        arguments |= {"lora_config": lora_config(folders), "cuda_graph_config": None}

    from tensorrt_llm import LLM
    from tensorrt_llm.executor import LoRARequest
    from tensorrt_llm.llmapi.llm_args import update_llm_args_with_extra_dict

    from llmserve.worker.engines.tensorrt_llm.engine import TensorRtLlmEngine

    # Grammars must see the card's tokenizer, and `LLM` would load its own without the revision.
    llm = LLM(**update_llm_args_with_extra_dict({"tokenizer": tokenizer}, arguments))
    adapters = {
        name: LoRARequest(name, number, str(folder))
        for number, (name, folder) in enumerate(folders.items(), 1)
    }
    return TensorRtLlmEngine(llm, card, adapters)


async def _prove(engine: "TensorRtLlmEngine", prober: Prober) -> None:
    for adapter in (None, *engine.card.adapters):  # A bad one must fail now, not under a request.
        try:
            await prober.run(length=2, adapter=adapter)
        except ServingError as error:
            what = f"adapter '{adapter}'" if adapter else "this model"
            raise LoadError(f"TensorRT-LLM cannot generate with {what}: see the log") from error
    engine.card = await proved_card(prober, engine.card)
    if not engine.healthy:
        raise LoadError("TensorRT-LLM stopped while its features were being tested: see the log")
    if not await prober.samples():
        advice = "set 'allow_advanced_sampling' in 'speculative_config'"
        log.warning("%s: TensorRT-LLM decodes only greedily: %s", engine.card.names[0], advice)
        engine.is_greedy_only = True
        engine.card = replace(engine.card, defaults=replace(engine.card.defaults, temperature=0))

"""Runs a model on vLLM's `AsyncLLM`, in the releases that llmserve's `vllm` extra allows."""

import itertools
from functools import partial
from typing import Any

import msgspec
from vllm.envs import enable_envs_cache
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from llmserve.logs import log
from llmserve.metrics.counters import drop_locks
from llmserve.protocol.card import ALL_FEATURES, EXTENSIONS, NO_PREFIX_CACHE
from llmserve.protocol.delta import (
    GRAMMAR_FAILED,
    Cancel,
    Delta,
    Emit,
    Logprobs,
    Prefill,
    failed,
    refused,
)
from llmserve.protocol.errors import ENGINE_STOPPED, InvalidRequest
from llmserve.protocol.tasks import Embed, Generate, Score
from llmserve.worker.checkpoint import make_card
from llmserve.worker.engines.base import Engine
from llmserve.worker.engines.conversions import from_ranked, salt_digest
from llmserve.worker.engines.selection import read_json
from llmserve.worker.engines.vllm_adapters import VllmAdapters
from llmserve.worker.engines.vllm_config import (
    MAX_LOGPROBS,
    USAGE_CONTEXT,
    configure,
    engine_arguments,
)
from llmserve.worker.engines.vllm_images import ImageInput
from llmserve.worker.engines.vllm_requests import Requests, Translation
from llmserve.worker.engines.vllm_scoring import (
    adapt_to_classifier,
    expose_logits,
    score_arguments,
    score_delta,
)
from llmserve.worker.engines.vllm_tokenizer import files_of, tokenizer_for_grammars
from llmserve.worker.engines.withdrawal import withdraw
from llmserve.worker.images import fitted
from llmserve.worker.spec import LoadError, ModelSpec

_MAX_INLINE_GRAMMAR = 64 * 2**10


def finds_device() -> bool:
    return not current_platform.is_unspecified()


async def load(spec: ModelSpec) -> Engine:
    arguments = engine_arguments(spec)
    if not finds_device():
        raise LoadError("vLLM finds no device that it was built for: try --engine transformers")
    drop_locks()  # vLLM updates dozens of metrics at each step, all from this event loop.
    adapt_to_classifier(arguments, read_json(spec, "config.json"))
    config = configure(spec, arguments)
    classifier = expose_logits(arguments, config.model_config)
    with tokenizer_for_grammars(config.model_config):
        llm = AsyncLLM.from_vllm_config(
            config,
            usage_context=USAGE_CONTEXT,
            enable_log_requests=arguments.enable_log_requests,
            aggregate_engine_logging=arguments.aggregate_engine_logging,
            disable_log_stats=arguments.disable_log_stats,
        )
    enable_envs_cache()  # Or vLLM would read the environment for every token.
    tasks = await llm.get_supported_tasks()
    if "generate" in tasks:
        fields = {}
    elif "embed" in tasks:
        fields = {"embedding_size": config.model_config.embedding_size}
    elif "classify" in tasks and classifier:
        fields = classifier
    else:
        raise LoadError("this model neither generates nor embeds text, and is no text classifier")
    adapters = {
        name: LoRARequest(name, number, path)
        for number, (name, path) in enumerate(spec.adapters.items(), 1)
    }
    for adapter in adapters.values():
        await llm.add_lora(adapter)  # A bad one must fail now, not under a request.
    return VllmEngine(llm, arguments.served_model_name, adapters, **fields)


class VllmEngine:
    def __init__(
        self, llm: AsyncLLM, names: list[str], adapters: dict[str, LoRARequest], **fields: Any
    ) -> None:
        self._llm = llm
        self._adapters = adapters
        self.adapter_store = VllmAdapters.of(llm, adapters)
        self._requests = Requests(llm)
        self._images = ImageInput(llm)
        config = llm.model_config
        generation_config = config.try_get_generation_config()
        if config.generation_config == "vllm":  # The operator wants no defaults from the model.
            generation_config = {"eos_token_id": generation_config.get("eos_token_id")}
        # Under any other policy, vLLM ignores a request's priority.
        has_priority = llm.vllm_config.scheduler_config.policy == "priority"
        has_lora = llm.vllm_config.lora_config is not None
        self.card = make_card(
            files_of(config, names),
            engine="vllm",
            names=names,
            tokenizer=self._llm.get_tokenizer(),
            generation_config=generation_config | config.override_generation_config,
            context_length=config.max_model_len,
            vocab_size=config.get_vocab_size(),
            # With LoRA on, scoring a prompt beside any other request crashes vLLM (seen in 0.32).
            features=ALL_FEATURES - {"prompt_logprobs"} if has_lora else ALL_FEATURES,
            adapters=tuple(adapters),
            takes_images=bool(self._images.placeholders),
            image_placeholders=self._images.placeholders,
            max_logprobs=config.max_logprobs if config.max_logprobs >= 0 else MAX_LOGPROBS,
            on_gpu=not current_platform.is_cpu(),
            extensions=EXTENSIONS if has_priority else EXTENSIONS - {"priority"},
            **fields,
        )
        if not llm.vllm_config.cache_config.enable_prefix_caching:
            extensions = self.card.extensions | {NO_PREFIX_CACHE}
            self.card = msgspec.structs.replace(self.card, extensions=extensions)
        if _speculation_refuses_min_p(llm.vllm_config.speculative_config):
            reason = "this release of vLLM cannot apply them with speculative decoding"
            self.card = withdraw(self.card, ("min_p", "logit_bias"), reason)
        self._keys = map(str, itertools.count())

    @property
    def healthy(self) -> bool:
        return not self._llm.errored

    def start(self, task: Generate | Embed | Score, emit: Emit) -> Cancel:
        has_logprobs = isinstance(task, Generate) and task.logprobs is not None
        prepare, to_delta = partial(self._arguments, task), partial(_delta, task)
        return self._requests.start(Translation(prepare, to_delta, _failure, has_logprobs), emit)

    def close(self) -> None:
        self._llm.shutdown()

    async def _arguments(self, task: Generate | Embed | Score) -> dict[str, Any]:
        origin = task.origin
        common = {
            "request_id": f"{origin.request_id}/{next(self._keys)}",
            "lora_request": self._adapters[task.adapter] if task.adapter else None,
            "trace_headers": {"traceparent": origin.traceparent} if origin.traceparent else None,
        }
        if isinstance(task, Score):
            return common | score_arguments(task, self._llm.get_tokenizer())
        if isinstance(task, Embed):
            return common | {
                "prompt": tokens_input(task.prompt),
                "params": PoolingParams(task="embed"),
            }
        prompt = await self._prompt(task)
        if task.images:
            task = fitted(task, len(prompt["prompt_token_ids"]), self.card.context_length)
        return common | {
            "prompt": prompt,
            "params": self._parameters(task),
            "priority": task.priority,
        }

    async def _prompt(self, task: Generate) -> Any:
        if task.images:
            prompt = await self._images.expand(task)
        elif len(task.grammar or "") > _MAX_INLINE_GRAMMAR:
            # vLLM checks a grammar on the event loop, unless its prompt is still to be processed.
            prompt = {"prompt_token_ids": task.prompt}
        else:
            prompt = tokens_input(task.prompt)
        if task.cache_salt:
            prompt["cache_salt"] = salt_digest(task.cache_salt)
        return prompt

    def _parameters(self, task: Generate) -> SamplingParams:
        sampling = task.sampling
        greedy = {"temperature": 0.0, "top_p": 1.0} if sampling.greedy else {}
        return SamplingParams(
            **msgspec.structs.asdict(sampling) | greedy,
            max_tokens=task.max_tokens,
            stop_token_ids=task.stop_tokens(self.card.end_tokens),
            allowed_token_ids=list(task.allowed_token_ids) or None,
            # Given the words as text, vLLM often fails to ban them after a space.
            _bad_words_token_ids=list(map(list, task.bad_words)) or None,
            logprobs=task.logprobs,
            logprob_token_ids=task.logprob_token_ids,
            prompt_logprobs=task.logprobs if task.prompt_logprobs else None,
            structured_outputs=task.grammar and StructuredOutputsParams(grammar=task.grammar),
            output_kind=RequestOutputKind.DELTA,
            detokenize=False,
            skip_clone=True,  # vLLM would make a deep copy.
        )


def _speculation_refuses_min_p(speculative_config: Any) -> bool:
    """Asks vLLM's own check, which covers `logit_bias` too, and which 0.35 no longer has."""
    try:
        if check := getattr(SamplingParams(min_p=0.5), "_validate_spec_decode", None):
            check(speculative_config)
    except Exception as error:
        return _is_client_error(error)
    return False


def _failure(error: Exception) -> Delta:
    if isinstance(error, InvalidRequest):
        return refused(error, "messages")
    if isinstance(error, EngineDeadError):
        return failed("unavailable", ENGINE_STOPPED)
    if _is_client_error(error):
        return failed("invalid", f"vLLM refused the request: {error}")
    log.error("A request failed", exc_info=error)
    return failed("failed", "The engine failed to generate.")


def _delta(task: Generate | Embed | Score, output: Any, is_first: bool) -> Delta:
    if isinstance(task, Score):
        return score_delta(task, output)
    if isinstance(task, Embed):
        vector = output.outputs.data.float().cpu().numpy().astype("<f4").tobytes()
        return Delta([], "stop", prefill=Prefill(len(task.prompt), embedding=vector))
    (new,) = output.outputs
    if new.finish_reason == "error" and task.grammar:  # vLLM ends a request whose matcher fails.
        return failed("invalid", GRAMMAR_FAILED)
    if new.finish_reason not in (None, "stop", "length"):
        return failed("failed", f"vLLM ended the request with '{new.finish_reason}'.")
    delta = Delta(list(new.token_ids), new.finish_reason)
    if task.logprob_token_ids:
        (found,) = new.logprobs
        asked = [(token, found[token].logprob) for token in task.logprob_token_ids]
        delta.logprobs = [Logprobs(found[delta.tokens[0]].logprob, asked)]
    elif task.logprobs is not None:
        delta.logprobs = _logprobs(delta.tokens, new.logprobs, task.logprobs)
    if is_first:
        delta.prefill = Prefill(
            len(output.prompt_token_ids), cached_tokens=output.num_cached_tokens
        )
        if output.prompt_logprobs and task.logprobs is not None:
            scored = output.prompt_logprobs[1:]
            delta.prefill.logprobs = _logprobs(task.prompt[1:], scored, task.logprobs)
    return delta


def _logprobs(tokens: list[int], positions: list[dict[int, Any]], top: int) -> list[Logprobs]:
    pairs = zip(positions, tokens, strict=True)
    return [from_ranked(found, token, top) for found, token in pairs]


def _is_client_error(error: Exception) -> bool:
    # Older releases raise ValueError; the class that replaced it is not in all supported ones.
    ancestors = {ancestor.__name__ for ancestor in type(error).__mro__}
    return not ancestors.isdisjoint({"ValueError", "VLLMClientError"})

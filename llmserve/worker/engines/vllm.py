"""vLLM's async engine. The supported releases are those of the `vllm` extra in pyproject.toml."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import os
from typing import Any

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.inputs import tokens_input
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from llmserve.generation.delta import Cancel, Delta, Emit, Score, failed
from llmserve.generation.request import Request
from llmserve.worker.engines.base import Engine, LoadError, ModelSpec
from llmserve.worker.engines.checkpoint import make_card
from llmserve.worker.wire import ENGINE_STOPPED

log = logging.getLogger("llmserve")

# Without one of these, vLLM's workers have no reason to listen beyond loopback.
_MULTI_NODE_KEYS = ("nnodes", "distributed_executor_backend", "data_parallel_address")


def finds_device() -> bool:
    return not current_platform.is_unspecified()


def load(spec: ModelSpec) -> Engine:
    spec.refuse_unknown("vllm", [field.name for field in dataclasses.fields(AsyncEngineArgs)])
    if not finds_device():
        raise LoadError("vLLM finds no device that it was built for: try --engine transformers")
    # A forked worker would inherit the relay's socket, and hide this process's death from it.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    if spec.arguments.keys().isdisjoint(_MULTI_NODE_KEYS):
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    return VllmEngine(AsyncEngineArgs(**_with_guidance(spec.arguments)))


def _with_guidance(arguments: dict[str, Any]) -> dict[str, Any]:
    """vLLM's `auto` prefers xgrammar, which cannot read the grammars that the frontend checks."""
    structured = {"backend": "guidance", **(arguments.get("structured_outputs_config") or {})}
    if structured != {"backend": "guidance"}:
        raise LoadError(
            "llmserve sets 'structured_outputs_config' itself: remove it from model.json"
        )
    # With one of these, vLLM would ignore the grammar for a while, or rescale log probabilities.
    for key, required in (("reasoning_parser", ""), ("logprobs_mode", "raw_logprobs")):
        if arguments.get(key, required) != required:
            raise LoadError(f"the vllm engine cannot honour '{key}' in model.json: remove it")
    return arguments | {"structured_outputs_config": structured}


class VllmEngine:
    def __init__(self, arguments: AsyncEngineArgs) -> None:
        self._llm = AsyncLLM.from_engine_args(arguments)
        config = self._llm.model_config
        generation_config = config.try_get_generation_config()
        if config.generation_config == "vllm":  # The operator wants no defaults from the model.
            generation_config = {"eos_token_id": generation_config.get("eos_token_id")}
        self.card = make_card(
            engine="vllm",
            names=arguments.served_model_name,
            tokenizer=self._llm.get_tokenizer(),
            generation_config=generation_config | config.override_generation_config,
            context_length=config.max_model_len,
            vocab_size=config.get_vocab_size(),
            features=["grammar", "logprobs", "logit_bias", "penalties"],
        )
        self._keys = map(str, itertools.count())
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def healthy(self) -> bool:
        return not self._llm.errored

    def start(self, request: Request, emit: Emit) -> Cancel:
        def forward(delta: Delta) -> None:
            # A cancellation lands only at the task's next wait, and output may be queued.
            if not task.cancelling():
                emit(delta)

        task = asyncio.create_task(self._generate(request, forward))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

        def cancel() -> None:
            task.cancel()  # vLLM aborts a request whose generator is cancelled.

        return cancel

    def close(self) -> None:
        self._llm.shutdown()

    async def _generate(self, request: Request, emit: Emit) -> None:
        try:
            prompt = tokens_input(request.prompt)
            outputs = self._llm.generate(prompt, self._parameters(request), next(self._keys))
            async with contextlib.aclosing(outputs):
                async for output in outputs:
                    emit(_delta(output.outputs[0], request))
        except EngineDeadError:
            emit(failed("unavailable", ENGINE_STOPPED))
        except Exception as error:
            if _is_clients_fault(error):
                emit(failed("invalid", f"vLLM refused the request: {error}"))
            else:
                log.exception("A request failed")
                emit(failed("failed", "The engine failed to generate."))

    def _parameters(self, request: Request) -> SamplingParams:
        sampling = request.sampling
        return SamplingParams(
            max_tokens=request.max_tokens,
            temperature=0.0 if sampling.greedy else sampling.temperature,
            top_p=1.0 if sampling.greedy else sampling.top_p,
            top_k=sampling.top_k,
            min_p=sampling.min_p,
            repetition_penalty=sampling.repetition_penalty,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            logit_bias=sampling.logit_bias,
            seed=sampling.seed,
            min_tokens=sampling.min_tokens,
            ignore_eos=sampling.ignore_eos,
            stop_token_ids=None if sampling.ignore_eos else self.card.end_tokens,
            logprobs=request.logprobs,
            structured_outputs=request.grammar and StructuredOutputsParams(grammar=request.grammar),
            output_kind=RequestOutputKind.DELTA,
            detokenize=False,
        )


def _delta(output: Any, request: Request) -> Delta:
    if output.finish_reason not in (None, "stop", "length"):
        return failed("failed", f"vLLM ended the request with '{output.finish_reason}'.")
    delta = Delta(list(output.token_ids), output.finish_reason)
    if request.logprobs is not None:
        positions = zip(delta.tokens, output.logprobs, strict=True)
        delta.scores = [_score(token, found, request.logprobs) for token, found in positions]
    return delta


def _score(token: int, found: dict[int, Any], alternatives: int) -> Score:
    ranked = sorted(found.items(), key=lambda item: item[1].rank)[:alternatives]
    return Score(found[token].logprob, [(other, entry.logprob) for other, entry in ranked])


def _is_clients_fault(error: Exception) -> bool:
    # Older releases raise ValueError; the class that replaced it is not in all supported ones.
    ancestors = {ancestor.__name__ for ancestor in type(error).__mro__}
    return not ancestors.isdisjoint({"ValueError", "VLLMClientError"})

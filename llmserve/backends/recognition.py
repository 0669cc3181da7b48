"""From a loaded model to a backend. Its contract is told from its tensors, never from a name."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace

import msgspec

from llmserve.backends.base import Backend, CannotServe
from llmserve.backends.calls import CallBackend
from llmserve.backends.cards import card_from_files
from llmserve.backends.contract import Contract
from llmserve.backends.neighbours import LoadedModel, PipelineParts
from llmserve.backends.probing import probe
from llmserve.backends.steps import StepBackend
from llmserve.backends.stock_vllm import StockVllm
from llmserve.backends.tensorrt_llm.core import Core
from llmserve.backends.tensorrt_llm.engine import EngineContract
from llmserve.backends.tensorrt_llm.llm_api import LlmApi
from llmserve.backends.tensorrt_llm.pipeline import Pipeline
from llmserve.backends.text import PlainText
from llmserve.protocol.card import ModelCard
from llmserve.protocol.tasks import Generate, Sampling
from llmserve.repository.profile import Profile
from llmserve.tokenization.vocabulary import Vocabulary
from llmserve.triton.base import Triton
from llmserve.triton.tensors import Signature

_CONTRACTS = (Core, LlmApi, Pipeline, StockVllm, PlainText)
_ADAPTER_INPUTS = ("lora_task_id", "lora_path")


def generates_text(signature: Signature) -> bool:
    return StepBackend.fits(signature) or any(kind.fits(signature) for kind in _CONTRACTS)


def is_worth_serving(signature: Signature) -> bool:
    """Of one that generates no text. TensorRT-LLM's tokenizer models outlive their engine."""
    return not signature.decoupled and "tokenizer_dir" not in signature.parameters


def hides_text_model(name: str, loaded: Mapping[str, LoadedModel]) -> bool:
    """Whether it is an ensemble with one among its steps, at any depth."""
    steps = {step.model_name for step in loaded[name].config.ensemble_scheduling.step}
    return any(
        generates_text(loaded[step].signature) or hides_text_model(step, loaded)
        for step in steps.intersection(loaded)
    )


async def connect(
    triton: Triton, loaded: LoadedModel, parts: PipelineParts, profile: Profile
) -> Backend:
    if not profile.use_text_input:
        if StepBackend.fits(loaded.signature):
            return await StepBackend.connect(triton, loaded.model)
        if parts.only_wrap_the_core:
            loaded = parts.cores[0]
    contract, card = await asyncio.to_thread(_describe, loaded, parts, profile)
    found = await probe(triton, contract, reads_grammars=profile.grammar_backend == "guidance")
    text_input = contract.text_input and msgspec.structs.replace(
        contract.text_input, allows_control_text=profile.allow_control_text
    )
    # The model's defaults are only advice, unlike a request's fields.
    defaults = {
        k: v for k, v in msgspec.to_builtins(card.defaults).items() if k in contract.features
    }
    card = msgspec.structs.replace(
        card,
        features=contract.features | found.features,
        defaults=Sampling(**defaults),
        text_input=text_input,
        max_beam_width=contract.max_beam_width,
        on_gpu=not isinstance(contract, PlainText),
        embedding_size=found.embedding_size,
        adapters=() if found.embedding_size else tuple(profile.adapters),
    )
    return CallBackend(triton, found.contract, card)


def _describe(
    loaded: LoadedModel, parts: PipelineParts, profile: Profile
) -> tuple[Contract, ModelCard]:
    signature = loaded.signature
    kind = next(kind for kind in _CONTRACTS if kind.fits(signature))
    if kind.needs_context_length and not profile.context_length:
        raise CannotServe("it needs a context_length, which is its engine's max_seq_len")
    card = card_from_files(profile, kind.engine)
    contract: Contract = kind(loaded.model, signature, Vocabulary(card), profile.adapters)
    if isinstance(contract, Pipeline):
        is_ensemble = parts.cores and loaded.config.HasField("ensemble_scheduling")
        core = (parts.cores[0].model, parts.cores[0].signature) if is_ensemble else None
        contract = replace(contract, adds_special_tokens=parts.adds_special_tokens, core=core)
    _check_inputs(contract)
    return _with_adapters(contract), card


def _check_inputs(contract: Contract) -> None:
    sent = contract.inputs(Generate([0], 1, text=""))
    for name in sorted(contract.signature.required):
        if sent.get(name) is None:
            raise CannotServe(f"it requires the input '{name}', which llmserve has no value for")
    for name, value in sent.items():
        try:
            contract.signature.tensors({name: value})
        except (AttributeError, TypeError, ValueError) as error:
            raise CannotServe(f"its input '{name}' has a type that llmserve cannot fill") from error


def _with_adapters(contract: Contract) -> Contract:
    if not contract.adapters or isinstance(contract, StockVllm):
        return contract
    if not any(map(contract.signature.takes, _ADAPTER_INPUTS)):
        raise CannotServe("it is given adapters, but has no input for one")
    if not all(contract.adapters.values()):
        raise CannotServe("on TensorRT-LLM, each of its adapters needs a folder")
    return contract.with_adapters_read() if isinstance(contract, EngineContract) else contract

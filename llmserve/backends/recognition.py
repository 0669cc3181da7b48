"""Makes the backend for a loaded model. Its tensors decide the contract, and never its name."""

import asyncio
from collections.abc import Mapping

import msgspec

from llmserve.backends.base import Backend, CannotServe
from llmserve.backends.calls import ContractBackend
from llmserve.backends.cards import card_from_files
from llmserve.backends.contract import Contract
from llmserve.backends.loaded import LoadedModel, PipelineParts
from llmserve.backends.probing import check_reads_special_tokens, probe
from llmserve.backends.steps import StepBackend
from llmserve.backends.stock_vllm import StockVllm
from llmserve.backends.tensorrt_llm.core import CoreModel
from llmserve.backends.tensorrt_llm.ensemble import EnsembleOrBls
from llmserve.backends.tensorrt_llm.llm_api import LlmApi
from llmserve.backends.text import PlainText
from llmserve.protocol.card import ModelCard
from llmserve.protocol.tasks import Generate, Sampling
from llmserve.repository.profile import Profile
from llmserve.tokenization.vocabulary import Vocabulary
from llmserve.triton.base import Triton
from llmserve.triton.tensors import Signature

# A model follows the first contract that fits it.
CONTRACTS: tuple[type[Contract], ...] = (CoreModel, LlmApi, EnsembleOrBls, StockVllm, PlainText)


def generates_text(signature: Signature) -> bool:
    return StepBackend.fits(signature) or any(kind.fits(signature) for kind in CONTRACTS)


def should_list_tensor_model(signature: Signature) -> bool:
    """Says whether to list a tensor model. TensorRT-LLM's leftover tokenizer models are not."""
    return not signature.decoupled and "tokenizer_dir" not in signature.parameters


def hides_text_model(name: str, loaded: Mapping[str, LoadedModel]) -> bool:
    """Says whether the model is an ensemble with a text model among its steps, at any depth."""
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
    if isinstance(contract, StockVllm) and (card.tokenizer.chat_template or profile.chat_template):
        await check_reads_special_tokens(triton, contract)
    probed = await probe(triton, contract, reads_grammars=profile.grammar_backend == "guidance")
    text_input = contract.text_input and msgspec.structs.replace(
        contract.text_input, allows_control_text=profile.allow_control_text
    )
    # The model's defaults are only advice, unlike a request's fields.
    advised = msgspec.to_builtins(card.defaults)
    defaults = {name: value for name, value in advised.items() if name in probed.features}
    card = msgspec.structs.replace(
        card,
        features=probed.features,
        defaults=Sampling(**defaults),
        text_input=text_input,
        max_beam_width=contract.max_beam_width,
        on_gpu=contract.on_gpu,
        embedding_size=probed.embedding_size,
        adapters=() if probed.embedding_size else tuple(profile.adapters),
    )
    return ContractBackend(triton, probed.contract, card)


def _describe(
    loaded: LoadedModel, parts: PipelineParts, profile: Profile
) -> tuple[Contract, ModelCard]:
    signature = loaded.signature
    kind = next(kind for kind in CONTRACTS if kind.fits(signature))
    if kind.needs_context_length and not profile.context_length:
        raise CannotServe("it needs a context_length, which is its engine's max_seq_len")
    card = card_from_files(profile, kind.engine)
    contract = kind(loaded.model, signature, Vocabulary(card), profile.adapters).with_parts(parts)
    _check_inputs(contract)
    return (contract.with_adapters() if profile.adapters else contract), card


def _check_inputs(contract: Contract) -> None:
    sent = contract.inputs(Generate([0], 1, text=""))
    if missing := [name for name in contract.signature.required if sent.get(name) is None]:
        name = min(missing)
        raise CannotServe(f"it requires the input '{name}', which llmserve has no value for")
    for name, value in sent.items():
        try:
            contract.signature.tensors({name: value})
        except (AttributeError, TypeError, ValueError) as error:
            raise CannotServe(f"its input '{name}' has a type that llmserve cannot fill") from error

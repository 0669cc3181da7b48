"""Sends test requests to learn what neither tensors nor version numbers say about a backend."""

import asyncio
import contextlib
import json
import logging
import secrets
from typing import Any, NamedTuple

import msgspec

from llmserve.backends.base import CannotServe
from llmserve.backends.calls import call
from llmserve.backends.contract import Contract
from llmserve.backends.stock_vllm import StockVllm
from llmserve.constraints.grammar import json_rule
from llmserve.logs import log
from llmserve.protocol.card import Feature
from llmserve.protocol.delta import Delta
from llmserve.protocol.tasks import Embed, Generate, Guide, Sampling, Task
from llmserve.triton.base import Triton

# An engine compiles its first grammar slowly, and may have a queue.
_TIMEOUT_SECONDS = 120
# No model writes this unless it is made to.
_CHOICE = "qz7Xv"
_GRAMMAR = f"start: {json_rule({'const': _CHOICE})}"
_MAX_TOKENS = 16
_GREEDY = Sampling(temperature=0)
# At this temperature, two replies are the same only if a seed makes them so.
_HIGH_TEMPERATURE = 2
# This rewards repetition so much that it changes any model's reply.
_NEGATIVE_PENALTY = -100.0
_SPECIAL_TOKENS_SENT = 8


class ProbeResult(NamedTuple):
    contract: Contract
    features: frozenset[Feature]
    embedding_size: int | None = None


async def probe(triton: Triton, contract: Contract, *, reads_grammars: bool) -> ProbeResult:
    """Finds a variant of the contract that works, and the features that it really has.

    A Lark grammar can crash an engine that cannot read it, so one is tried only if the operator
    has said that the engine `reads_grammars`.
    """
    variants = list(contract.working_variants())
    if len(variants) > 1:
        contract = await _first_working(triton, variants)
    features = contract.features - await _ignored_fields(triton, contract)
    for guided in contract.guided_variants():
        if await _reply(triton, guided, guide=Guide("choice", json.dumps([_CHOICE]))) != _CHOICE:
            continue
        if reads_grammars:
            if await _reply(triton, guided, grammar=_GRAMMAR) == json.dumps(_CHOICE):
                return ProbeResult(guided, features | {"guide", "grammar"})
            log.warning("%s: its grammar_backend is not guidance after all", contract.model.name)
        return ProbeResult(guided, features | {"guide"})
    if contract.may_embed:
        *_, last = await _ask(triton, contract, Embed(_hello(contract).prompt))
        if last.prefill and last.prefill.embedding:
            return ProbeResult(contract, features, embedding_size=len(last.prefill.embedding) // 4)
    return ProbeResult(contract, features)


async def check_reads_special_tokens(triton: Triton, contract: StockVllm) -> None:
    """Raises `CannotServe` if vLLM would read a chat template's special tokens as plain text.

    It does with Mistral's own tokenizer, which it chooses by itself for Mistral's repositories.
    """
    vocabulary = contract.vocabulary
    text = "Hello" + vocabulary.decode(vocabulary.end_tokens[:1]) * _SPECIAL_TOKENS_SENT
    task = Generate(vocabulary.encode_raw(text), 1, _GREEDY, text=text)
    *_, last = await _ask(triton, contract, task)
    if last.prefill and last.prefill.tokens >= len(task.prompt) + _SPECIAL_TOKENS_SENT:
        raise CannotServe(
            "its tokenizer reads the chat template's special tokens as plain text: set"
            " 'tokenizer_mode' to 'hf' in model.json, or use llmserve's backend"
        )


async def _first_working(triton: Triton, variants: list[Contract]) -> Contract:
    for variant in variants:
        if not (await _ask(triton, variant, _hello(variant, max_tokens=2)))[-1].failure:
            return variant
    raise CannotServe("it fails a plain request; Triton's log says why")


async def _ignored_fields(triton: Triton, contract: Contract) -> set[Feature]:
    doubtful = sorted(contract.may_ignore & contract.features)
    ignored = {name for name in doubtful if not await _has_effect(triton, contract, name)}
    if ignored:
        log.warning(
            "%s: %s had no effect on a test request, so requests that set one will be refused",
            contract.model.name,
            ", ".join(sorted(ignored)),
        )
    return ignored


async def _has_effect(triton: Triton, contract: Contract, field: Feature) -> bool:
    """Says whether a reply can be repeated, and changes with this field alone."""
    if field == "seed":
        usual, other = (Sampling(temperature=_HIGH_TEMPERATURE, seed=seed) for seed in (1, 2))
    else:
        usual, other = _GREEDY, msgspec.structs.replace(_GREEDY, **{field: _NEGATIVE_PENALTY})
    # The changed request goes first, so that the two others find the prefix cache in one state.
    changed = await _reply(triton, contract, sampling=other)
    first, again = [await _reply(triton, contract, sampling=usual) for _ in range(2)]
    return None not in (changed, first) and first == again != changed


def _hello(
    contract: Contract, max_tokens: int = _MAX_TOKENS, sampling: Sampling = _GREEDY, **fields: Any
) -> Generate:
    tokens = contract.vocabulary.encode_raw("Hello")
    return Generate(tokens, max_tokens, sampling, text="Hello", **fields)


async def _ask(triton: Triton, contract: Contract, task: Task) -> list[Delta]:
    replies = call(triton, contract, task, secrets.token_hex(12), logging.DEBUG)
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS), contextlib.aclosing(replies):
            deltas = [delta async for delta in replies]
    except TimeoutError as error:
        reason = f"it did not answer a test request in {_TIMEOUT_SECONDS} seconds"
        raise CannotServe(reason) from error
    deltas = deltas[: next(i for i, delta in enumerate(deltas, 1) if delta.is_last)]
    if (failure := deltas[-1].failure) and failure.kind == "unavailable":
        raise CannotServe("Triton could not run a test request")  # That says nothing of the model.
    return deltas


async def _reply(triton: Triton, contract: Contract, **fields: Any) -> str | None:
    """Returns the text of the reply to a test request, or None if the request fails."""
    deltas = await _ask(triton, contract, _hello(contract, **fields))
    if deltas[-1].failure:
        return None
    vocabulary = contract.vocabulary
    tokens = [t for delta in deltas for t in delta.tokens if t not in vocabulary.skipped_tokens]
    text = "".join(delta.chunk.text for delta in deltas if delta.chunk)
    return (text + vocabulary.decode(tokens)).strip()

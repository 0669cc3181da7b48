"""Scores texts, and pairs of a query and a document, with a sequence classifier."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from llmserve.inference.batch import run_batch
from llmserve.inference.prompts import check_token_ids
from llmserve.protocol.card import Classifier
from llmserve.protocol.delta import error_for
from llmserve.protocol.errors import ContextExceeded, GenerationFailed, InvalidRequest, too_long
from llmserve.protocol.tasks import Origin, Score
from llmserve.routing.text_model import TextModel
from llmserve.tokenization.segments import SegmentTemplate, truncate_pair

# The query is copied for each document, so a small body could otherwise take gigabytes.
MAX_PAIR_TOKENS = 2**22

Logits = NDArray[np.float64]


@dataclass(frozen=True)
class TokenLimits:
    """Holds the lengths to which a client lets its texts be cut."""

    prompt: int | None = None
    """This counts special tokens too, and -1 means the model's context."""
    query: int | None = None
    document: int | None = None
    """If this is set, a document is also cut to the room that its query leaves."""


def classifier_of(model: TextModel) -> Classifier:
    if not model.card.classifier:
        raise InvalidRequest(f"The model {model.name!r} does not classify text.", param="model")
    return model.card.classifier


def prepare_texts(
    model: TextModel,
    inputs: Mapping[str, str | list[int]],
    *,
    truncate: int | None = None,
    add_special_tokens: bool = True,
) -> list[Score]:
    """Returns a task for each input. The keys are the names that errors give them."""
    classifier_of(model)
    template, tasks = model.vocabulary.single_template, []
    for param, given in inputs.items():
        if not given:
            raise InvalidRequest(f"'{param}' is empty.", param=param)
        if isinstance(given, str) and add_special_tokens:
            tokens, segment_ids = template.fill(
                _encode(model, given, _room(model, truncate, template))
            )
        else:
            keep = _room(model, truncate)
            tokens = _encode(model, given, keep) if isinstance(given, str) else given[:keep]
            segment_ids = bytes(len(tokens))
        tasks.append(_task(model, tokens, segment_ids, param, f"'{param}'"))
    return tasks


def prepare_pairs(
    model: TextModel, queries: Sequence[str], documents: Mapping[str, str], limits: TokenLimits
) -> list[Score]:
    """Pairs each query with a document. The keys are the names that errors give the documents."""
    if not (model.card.classifier and model.card.classifier.reranks):
        raise InvalidRequest(f"The model {model.name!r} is not a reranker.", param="model")
    template, context = model.vocabulary.pair_template, model.card.context_length
    room = _room(model, limits.prompt, template)
    if_cut = context if room else None  # No more than this can stay, so the rest is not encoded.
    encode_query = cache(lambda text: _encode(model, text, limits.query or if_cut))
    tasks, total = [], 0
    for query, (param, document) in zip(queries, documents.items(), strict=True):
        first, second = encode_query(query), _encode(model, document, limits.document or if_cut)
        if room:
            first, second = truncate_pair(first, second, room)
        elif limits.document:
            # A query that leaves less than this is refused, as every score would mean nothing.
            second = second[: max(context // 4, context - template.special_tokens - len(first))]
        tokens, segment_ids = template.fill(first, second)
        tasks.append(_task(model, tokens, segment_ids, param, f"'{param}' and its query"))
        if (total := total + len(tokens)) > MAX_PAIR_TOKENS:
            message = f"Together, the pairs are above the limit of {MAX_PAIR_TOKENS} tokens."
            raise InvalidRequest(message, param=param)
    return tasks


async def score(
    model: TextModel,
    tasks: Sequence[Score],
    origin: Origin,
    width: int,
    on_progress: Callable[[int], None],
) -> Logits:
    """Returns a row of logits for each task, and reports how many tokens have run so far."""
    # An engine batches tasks as they arrive, so in this order it needs the least padding.
    order = sorted(range(len(tasks)), key=lambda index: len(tasks[index].prompt))
    logits, tokens = np.empty((len(tasks), len(classifier_of(model).labels))), 0
    async with aclosing(run_batch(model, [tasks[i] for i in order], origin, width)) as deltas:
        for index in order:
            delta = await anext(deltas)
            if not (delta.prefill and delta.prefill.logits):
                raise error_for(delta)
            logits[index] = np.frombuffer(delta.prefill.logits, "<f4")
            on_progress(tokens := tokens + len(tasks[index].prompt))
        await anext(deltas, None)  # Otherwise the last task would be cancelled after its end.
    if not np.isfinite(logits).all():
        raise GenerationFailed("The model gave a score that is not a finite number.")
    return logits


def sigmoid(logits: Logits) -> Logits:
    return np.exp(-np.logaddexp(0, -logits))


def activate(classifier: Classifier, logits: Logits) -> Logits:
    if classifier.activation == "softmax":
        probabilities: Logits = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
        return probabilities
    return sigmoid(logits) if classifier.activation == "sigmoid" else logits


def _room(
    model: TextModel, truncate: int | None, template: SegmentTemplate | None = None
) -> int | None:
    """Returns how many tokens of text `truncate_prompt_tokens` keeps, or None if it is unset."""
    if truncate is None:
        return None
    limit = model.card.context_length if truncate == -1 else truncate
    if (room := limit - (template.special_tokens if template else 0)) < 1:
        message = f"{limit} tokens leave no room beside the tokenizer's special tokens."
        raise InvalidRequest(message, param="truncate_prompt_tokens")
    return room


def _encode(model: TextModel, text: str, keep: int | None) -> list[int]:
    if keep:
        return model.vocabulary.encode_truncated(text, keep, "right", add_special_tokens=False)
    return model.vocabulary.encode_raw(text, add_special_tokens=False)


def _task(
    model: TextModel, tokens: list[int], segment_ids: bytes, param: str, subject: str
) -> Score:
    if not tokens:
        raise InvalidRequest(f"{subject} came to no tokens.", param=param)
    if len(tokens) > (context := model.card.context_length):
        message = too_long(context, f"{subject} came to {len(tokens)} tokens")
        advice = "To have long texts cut, set 'truncate_prompt_tokens' to -1."
        raise ContextExceeded(f"{message} {advice}", param=param)
    check_token_ids(model, tokens, param)
    return Score(tokens, segment_ids, adapter=model.adapter)

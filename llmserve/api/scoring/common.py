"""Defines the fields and the steps that reranking, scoring and classifying share."""

import asyncio
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, ClassVar, TypeVar

from pydantic import Field

from llmserve.api.handler import RequestHandler
from llmserve.api.openai.fields import IGNORED_FIELDS, Truncation
from llmserve.api.parsing import Integer, ModelBody
from llmserve.inference.batch import MAX_INPUTS, batch_width
from llmserve.inference.scoring import Logits, TokenLimits, score
from llmserve.protocol.errors import InvalidRequest
from llmserve.protocol.tasks import Score
from llmserve.routing.text_model import TextModel

NON_EMPTY = Field(min_length=1, fail_fast=True)
Limit = Annotated[Integer, Field(ge=0)]  # As in vLLM, 0 means no limit.

_Item = TypeVar("_Item")


class ScoringBody(ModelBody):
    ignored_fields: ClassVar = IGNORED_FIELDS
    no_op_values: ClassVar = {
        "padding": ("do_not_pad",),
        "priority": (0,),
        "truncation_side": ("right",),
    }

    truncate_prompt_tokens: Truncation | None = None
    use_activation: bool = True

    @abstractmethod
    def prepare(self, model: TextModel) -> list[Score]: ...


class PairsBody(ScoringBody):
    max_tokens_per_query: Limit = 0
    max_tokens_per_doc: Limit = 0

    @property
    def limits(self) -> TokenLimits:
        query, document = self.max_tokens_per_query or None, self.max_tokens_per_doc or None
        return TokenLimits(self.truncate_prompt_tokens, query, document)


def named(param: str, items: Sequence[_Item]) -> dict[str, _Item]:
    """Returns a field's items under the names that errors give them, unless there are too many."""
    if len(items) > MAX_INPUTS:
        message = f"'{param}' has {len(items)} items, above the limit of {MAX_INPUTS}."
        raise InvalidRequest(message, param=param)
    return {f"{param}[{at}]" if len(items) > 1 else param: item for at, item in enumerate(items)}


async def logits_for(handler: RequestHandler, body: ScoringBody, model: TextModel) -> Logits:
    tasks = await asyncio.to_thread(body.prepare, model)
    width = handler.slot.widen(batch_width(model, tasks), 0)
    return await score(
        model, tasks, handler.record.origin, width, lambda tokens: handler.meter.used(tokens, 0)
    )


def usage(handler: RequestHandler) -> dict[str, int]:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), handler.meter.prompt_tokens)

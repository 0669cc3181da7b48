"""Gives every task of a request its key's priority and cache salt, whichever route made it."""

from functools import cache

from msgspec.structs import replace

from llmserve.inference.keys import ApiKey
from llmserve.logs import log
from llmserve.protocol.card import NO_PREFIX_CACHE
from llmserve.protocol.delta import Cancel, Emit
from llmserve.protocol.errors import InvalidRequest
from llmserve.protocol.tasks import Generate, Task
from llmserve.routing.text_model import TextModel


def keyed(model: TextModel, key: ApiKey, priority: int) -> TextModel:
    """Returns the model as this key calls it, in a request that was admitted at `priority`."""
    is_plain = key.priority is None and not priority and not key.cache_salt
    return model if is_plain else _KeyedModel(model, key, priority)


class _KeyedModel(TextModel):
    """Shares all of a model's state, as `TextModel.with_adapter` does."""

    def __init__(self, model: TextModel, key: ApiKey, priority: int) -> None:
        vars(self).update(vars(model))
        self._key, self._priority = key, priority

    def start(self, task: Task, emit: Emit) -> Cancel:
        return super().start(self._salted(self._prioritised(task)), emit)

    def _prioritised(self, task: Task) -> Task:
        if not isinstance(task, Generate):
            return task
        if "priority" not in self.card.extensions:
            if self._key.priority:
                _warn_once(self.name)
            return task
        # A task's priority is 0 if its request gave none.
        return replace(task, priority=max(task.priority or self._priority, self._priority))

    def _salted(self, task: Task) -> Task:
        if not (salt := self._key.cache_salt) or NO_PREFIX_CACHE in self.card.extensions:
            return task
        if isinstance(task, Generate) and "cache_salt" in self.card.extensions:
            return replace(task, cache_salt=f"{salt}:{task.cache_salt or ''}")
        if self.card.engine == "transformers" and not isinstance(task, Generate):
            return task  # That engine has a prefix cache only for generating.
        message = (
            f"This server keeps keys from sharing a prefix cache (--prefix-cache-scope), but the"
            f" {self.card.engine} engine cannot do that for this request to {self.name!r}."
            " Its operator can set 'enable_prefix_caching' to false."
        )
        raise InvalidRequest(message, param="model")


@cache
def _warn_once(model: str) -> None:
    advice = "on vLLM, set 'scheduling_policy' to 'priority'"
    log.warning("%s: keys' priorities order llmserve's queue, not the engine's: %s", model, advice)

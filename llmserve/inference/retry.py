"""Moves a failed request to another replica or version."""

import itertools
from collections.abc import Awaitable, Callable

from llmserve.metrics.frontend import RequestMeter
from llmserve.protocol.errors import EngineLost, GenerationFailed, ServingError, Unavailable
from llmserve.routing.registry import ModelRegistry
from llmserve.routing.route import Route
from llmserve.routing.tensor_model import Result, TensorModel, TensorRequest
from llmserve.routing.text_model import TextModel

_MAX_RETRIES = 3


async def run_with_retries(
    registry: ModelRegistry,
    name: str,
    attempt: Callable[[TextModel], Awaitable[None]],
    has_replied: Callable[[], bool],
    meter: RequestMeter,
) -> None:
    """Retries a request for a text model, for as long as its client has been sent nothing.

    Each attempt starts from the request's body, because another version may have another tokenizer.
    """
    model = registry.get(name)
    for retries in itertools.count():
        meter.identify(model.name)
        try:
            await attempt(model)
            return
        except (Unavailable, GenerationFailed) as error:
            route = registry.table.by_name.get(name)
            fallback = route.fallback(model, error) if route else None
            is_last = retries == _MAX_RETRIES or isinstance(error, EngineLost)
            if has_replied() or not fallback or is_last:
                raise
            meter.retried()
            meter.used(0, 0)  # A client does not pay for an attempt that the server failed.
            model = fallback


async def call_with_retries(
    route: Route[TensorModel], call: TensorRequest, meter: RequestMeter
) -> tuple[int, Result]:
    """Calls a tensor model, and returns the version that answered with its result."""
    live = route.live_model
    # A sequence has state, so all of it goes to one version.
    model = live if call.parameters.get("sequence_id") else route.pick()
    try:
        return model.version, await model.call(call, meter.retried)
    except ServingError:
        if model is live:
            raise
    meter.retried()
    result = await live.call(call, meter.retried)
    model.pool.failed_requests += 1  # Only now is it clear that the request was not at fault.
    return live.version, result

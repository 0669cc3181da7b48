"""Runs tasks through a tensor contract, with one Triton stream for each request."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncGenerator

from llmserve.backends.contract import Contract, Values
from llmserve.backends.tensorrt_llm.beam_width import BeamWidthGate
from llmserve.logs import log
from llmserve.protocol.card import ModelCard
from llmserve.protocol.delta import Cancel, Delta, Emit, failed
from llmserve.protocol.errors import ENGINE_STOPPED, InvalidRequest
from llmserve.protocol.tasks import BeamSearch, Task
from llmserve.triton.base import Triton, infer, is_dead_stub
from llmserve.triton.errors import TritonError

# After its last delta, a call gets this long to end by itself.
_LINGER_SECONDS = 0.25
_STOP_SECONDS = 5


class ContractBackend:
    is_outdated = False

    def __init__(self, triton: Triton, contract: Contract, card: ModelCard) -> None:
        self.card = card
        self._triton = triton
        self._contract = contract
        self._beam_widths = BeamWidthGate()
        self._running: set[asyncio.Task[None]] = set()
        self._live: dict[str, tuple[asyncio.Task[None], Emit]] = {}

    @property
    def is_idle(self) -> bool:
        return not self._running

    def start(self, task: Task, emit: Emit) -> Cancel:
        request_id = f"{task.origin.request_id}/{secrets.token_hex(8)}"  # Clients repeat theirs.
        running = asyncio.create_task(self._run(request_id, task))
        self._running.add(running)
        running.add_done_callback(self._running.discard)
        self._live[request_id] = running, emit

        def cancel() -> None:
            if self._live.pop(request_id, None):
                running.cancel()

        return cancel

    async def is_ready(self) -> bool:
        with contextlib.suppress(TritonError):
            return await self._triton.is_ready(self._contract.model)
        return False

    def fail_all(self, reason: str) -> None:
        for request_id, (running, _) in list(self._live.items()):
            self._emit(request_id, failed("unavailable", reason))
            running.cancel()

    def close(self) -> None:
        self.fail_all("The server is shutting down.")

    async def _run(self, request_id: str, task: Task) -> None:
        name = self._contract.model.name
        try:
            async with (
                self._beam_widths.admit(task.width if isinstance(task, BeamSearch) else 1),
                asyncio.timeout(None) as deadline,
                contextlib.aclosing(call(self._triton, self._contract, task, request_id)) as out,
            ):
                async for delta in out:
                    self._emit(request_id, delta)
                    if delta.is_last and deadline.when() is None:
                        deadline.reschedule(asyncio.get_running_loop().time() + _LINGER_SECONDS)
        except TimeoutError:
            pass
        except InvalidRequest as error:
            self._emit(request_id, failed("invalid", error.message, error.param))
        except TritonError as error:
            log.error("%s: lost the stream from Triton: %s", name, error)
            self._emit(request_id, failed("unavailable", "The connection to Triton was lost."))
            if is_dead_stub(str(error)):
                self.fail_all(ENGINE_STOPPED)
        except Exception:
            log.exception("%s: its reply breaks the %s contract", name, self._contract.engine)
            self._emit(request_id, failed("failed", "The model's reply could not be read."))

    def _emit(self, request_id: str, delta: Delta) -> None:
        if live := self._live.get(request_id):
            if delta.is_last:
                del self._live[request_id]
            live[1](delta)


async def call(
    triton: Triton,
    contract: Contract,
    task: Task,
    request_id: str,
    error_level: int = logging.ERROR,
    extra_inputs: Values | None = None,
) -> AsyncGenerator[Delta]:
    """Yields one request's deltas. The caller must ignore any after the first that `is_last`."""
    (values, reader), answered = contract.translate(task), False
    inputs = contract.signature.tensors({**values, **(extra_inputs or {})})
    stream = triton.stream(contract.model)
    outputs = [name for name in contract.outputs if name in contract.signature.outputs]
    stream.send(request_id, inputs, outputs)
    stream.finish_sending()
    try:
        async for response in stream:
            if is_dead_stub(response.error):
                raise TritonError(response.error)
            if response.error:
                break
            if response.outputs:
                answered = True
                yield reader.feed({name: t.values() for name, t in response.outputs.items()})
        else:
            yield reader.end()
            return
    except (asyncio.CancelledError, GeneratorExit):
        stream.cancel()
        await _stop(triton, contract, request_id)
        raise
    finally:
        stream.cancel()
    if answered or extra_inputs or not (extra := contract.retry(task, response.error)):
        log.log(error_level, "%s: a request failed: %r", contract.model.name, response.error)
        yield contract.failure(response.error)
        return
    again = call(triton, contract, task, request_id, error_level, extra)
    async with contextlib.aclosing(again):
        async for delta in again:
            yield delta


async def _stop(triton: Triton, contract: Contract, request_id: str) -> None:
    if stop_request := contract.stop_request():
        with contextlib.suppress(TritonError, TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS):
                await infer(triton, *stop_request, request_id)

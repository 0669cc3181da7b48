"""Serves the baseline (the floor): bare uvicorn writing events of the same size and pace."""

import asyncio
import json
import sys

import uvicorn
from starlette.types import Receive, Scope, Send

STEP_SECONDS = 0.02

_EVENT = (
    b'data: {"id":"chatcmpl-000000000000000000000000","object":"chat.completion.chunk",'
    b'"created":1700000000,"model":"m","choices":[{"index":0,"delta":{"content":" quick"},'
    b'"logprobs":null,"finish_reason":null}]}\n\n'
)
_step = asyncio.Event()


async def _tick() -> None:
    loop = asyncio.get_running_loop()
    due = loop.time()
    while True:
        due = max(due + STEP_SECONDS, loop.time())
        await asyncio.sleep(due - loop.time())
        _step.set()
        _step.clear()


async def app(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "lifespan":
        await receive()
        await send({"type": "lifespan.startup.complete"})
        await _tick()
    tokens = json.loads((await receive())["body"] or "{}").get("max_tokens", 0)
    headers = [(b"content-type", b"text/event-stream")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for _ in range(tokens):
        await _step.wait()
        await send({"type": "http.response.body", "body": _EVENT, "more_body": True})
    await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


if __name__ == "__main__":
    uvicorn.run(app, port=int(sys.argv[1]), loop="uvloop", http="httptools", log_level="error")

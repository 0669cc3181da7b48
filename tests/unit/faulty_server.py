"""Serves the real application over a toy model on loopback, behind a proxy that injects faults."""

import asyncio
import contextlib
import itertools
import json
import random
import socket
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass

import uvicorn
from llguidance import LLMatcher

from llmserve.metrics.counters import Counter
from llmserve.protocol.delta import Delta, Prefill
from llmserve.protocol.tasks import Embed
from tests.unit.conftest import Api
from tests.unit.toys import END, ScriptedBackend, decoded, routes_to, served


class ToyModel(ScriptedBackend):
    """Honours seeds, grammars and cancelling as an engine does, but never answers a question."""

    answer = "Purple elephants jog by the quay."
    thought = "Hmm."
    stops_when_cancelled = True
    step_seconds = 0.001
    """Only requests that set `ignore_eos` take this long for a token."""

    def __init__(self, card, generated):
        super().__init__(card)
        self._generated = generated
        self._running = set()

    def start(self, task, emit):
        self.requests.append(task)
        if isinstance(task, Embed):
            numbers = random.Random(str(task.prompt))
            vector = struct.pack("<8f", *(numbers.gauss(0, 1) for _ in range(8)))
            prefill = Prefill(len(task.prompt), embedding=vector)
            return self._play([Delta([], "stop", prefill=prefill)], emit)

        async def generate():
            for count, token in enumerate(self._tokens(task), 1):
                await asyncio.sleep(self.step_seconds * task.sampling.ignore_eos)
                self._generated.value += 1
                finish = "stop" if token == END else "length" if count == task.max_tokens else None
                if not cancelled.is_set():
                    emit(Delta([token], finish))
                if finish:
                    return

        cancelled = asyncio.Event()
        self._running.add(running := asyncio.create_task(generate()))
        return running.cancel if self.stops_when_cancelled else cancelled.set

    def _tokens(self, task):
        encode, text, thought = self.vocabulary.encode_rendered, self.answer, self.thought
        if task.sampling.temperature > 1:
            text = thought = "".join(random.Random(task.sampling.seed).choices("cdfghijk", k=20))
        thinks = decoded(self.vocabulary, task.prompt).endswith("<think>")
        thought = encode(f"{thought}</think>") if thinks else []
        if task.grammar:
            return self._constrained(task.grammar, thought)
        if task.sampling.ignore_eos:
            return itertools.cycle(encode(text))
        return [*thought, *encode(text), END]

    def _constrained(self, lark, thought):
        grammar = LLMatcher.grammar_from_lark(lark)
        matcher = LLMatcher(self.vocabulary.llguidance_tokenizer, grammar)
        assert matcher.consume_tokens(thought)
        yield from thought
        whitespace = set(self.vocabulary.encode_rendered(" \n\r\t"))
        while not matcher.is_accepting():
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            token = min(allowed, key=lambda token: (token in whitespace, -token))
            matcher.consume_token(token)
            yield token
        yield END


@dataclass
class Fault:
    request: Callable[[dict], object] = lambda body: None
    """This changes a request's body in place."""
    reply: Callable[[bytes], bytes] = lambda piece: piece
    """This rewrites each piece of a reply's body."""
    path: str = "/"
    buffers: bool = False
    """If this is true, the proxy reads the whole reply before it sends any of it."""


class FaultyServer:
    def __init__(self, card, **options):
        api = Api(card, **options)
        api.metrics.watch_load(lambda: self.other_requests, lambda: 0)
        generated = Counter(api.metrics.registry, "vllm:generation_tokens", "Tokens.", ["model"])
        self.model = ToyModel(card, generated.of("toy"))
        api.registry.table = routes_to(served(self.model))
        self.fault, self.other_requests, self._app = Fault(), 0, api.app

    @contextlib.contextmanager
    def running(self):
        config = uvicorn.Config(
            self._proxy, interface="asgi3", lifespan="off", log_level="critical"
        )
        server = uvicorn.Server(config)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            try:
                yield self
            finally:
                server.should_exit = True
                thread.join()

    async def _proxy(self, scope, receive, send):
        fault = self.fault if scope["path"].startswith(self.fault.path) else Fault()
        body, held = b"", []
        while (message := await receive()).get("more_body"):
            body += message["body"]
        if body := body + message["body"]:
            fault.request(fields := json.loads(body))
            body = json.dumps(fields).encode()
        unread = [{"type": "http.request", "body": body}]

        async def from_client():
            return unread.pop() if unread else await receive()

        async def to_client(message):
            if "headers" in message:
                message = _without_length(message)
            else:
                message = message | {"body": fault.reply(message.get("body", b""))}
            held.append(message)
            while held and not fault.buffers:
                await send(held.pop())

        await self._app(_without_length(scope), from_client, to_client)
        for message in held:
            await send(message)


def _without_length(message):
    return message | {"headers": [h for h in message["headers"] if h[0] != b"content-length"]}

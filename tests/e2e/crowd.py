"""Runs many chat clients at once, and records how each request ended."""

import http.client
import json
import threading
import time
from typing import NamedTuple
from urllib.parse import urlsplit

from tests.e2e.harness import KEY, chat_body, eventually


class Ending(NamedTuple):
    status: int
    version: str | None
    body: bytes
    at: float

    @property
    def is_complete(self):
        ending = self.body.endswith(b"data: [DONE]\n\n") or b'"usage":{' in self.body
        return self.status == 200 and ending

    @property
    def error(self):
        last = self.body.strip().rpartition(b"\n")[2].removeprefix(b"data: ")
        return json.loads(last)["error"]


class Crowd:
    """Runs concurrent clients, each with one request or, with `repeat`, one after another.

    Entering waits until as many responses have begun as there are clients. Leaving waits for the
    clients, and fails if a connection broke or hung.
    """

    def __init__(self, server, clients, *, repeat=False, **fields):
        self.endings, self.begun = [], []
        self._address = urlsplit(server.url).netloc
        self._fields = {"stream": True} | fields
        self._repeat, self._errors = repeat, []
        self._threads = [
            threading.Thread(target=self._run, args=[n], daemon=True) for n in range(clients)
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        eventually(lambda: self._errors or len(self.begun) >= len(self._threads))
        return self

    def __exit__(self, failure, *_):
        self._repeat = False
        if not failure:
            for thread in self._threads:
                thread.join()
            assert self._errors == []

    def _run(self, number):
        try:
            self._ask(f"Client {number}")
            while self._repeat:
                self._ask(f"Client {number}")
        except Exception as error:
            self._errors.append(error)

    def _ask(self, content):
        connection = http.client.HTTPConnection(self._address, timeout=30)
        body = json.dumps(chat_body(content, **self._fields))
        connection.request("POST", "/v1/chat/completions", body, {"authorization": f"Bearer {KEY}"})
        response = connection.getresponse()
        self.begun.append(response.status)
        version = response.getheader("x-model-version")
        self.endings.append(Ending(response.status, version, response.read(), time.monotonic()))
        connection.close()

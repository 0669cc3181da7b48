"""Many clients at once, and how each of their requests ended."""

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
    """A reply that is cut short or hangs fails the test, on leaving."""

    def __init__(self, server, clients, *, repeat=False, **fields):
        self.endings, self.begun = [], []
        self._address = urlsplit(server.url).netloc
        self._fields = {"stream": True} | fields
        self._repeat, self._faults = repeat, []
        self._threads = [
            threading.Thread(target=self._run, args=[n], daemon=True) for n in range(clients)
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        eventually(lambda: self._faults or len(self.begun) >= len(self._threads))
        return self

    def __exit__(self, failure, *_):
        self._repeat = False
        if not failure:
            for thread in self._threads:
                thread.join()
            assert self._faults == []

    def _run(self, number):
        try:
            self._ask(f"Client {number}")
            while self._repeat:
                self._ask(f"Client {number}")
        except Exception as error:
            self._faults.append(error)

    def _ask(self, content):
        connection = http.client.HTTPConnection(self._address, timeout=30)
        body = json.dumps(chat_body(content, **self._fields))
        connection.request("POST", "/v1/chat/completions", body, {"authorization": f"Bearer {KEY}"})
        response = connection.getresponse()
        self.begun.append(response.status)
        version = response.getheader("x-model-version")
        self.endings.append(Ending(response.status, version, response.read(), time.monotonic()))
        connection.close()

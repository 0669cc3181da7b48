"""A Python model that speaks the released protocol between a frontend and an engine.

It does what a tiny real model cannot: it takes images, and it fails in the way that a request's
`seed` chooses. Its failure's message is the request that it received.
"""

import json
import sys
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton

FAILURES = {1: "invalid", 2: "too_long", 3: "failed", 4: "unavailable"}


class TritonPythonModel:
    def initialize(self, arguments):
        folder = Path(__file__).parent
        sys.path.append(json.loads((folder / "site-packages.json").read_bytes()))
        import msgspec

        self.msgpack = msgspec.msgpack
        self.card = self.msgpack.decode((folder / "card.msgpack").read_bytes())
        self.series = 0

    def execute(self, requests):
        return list(map(self.respond, requests))

    def respond(self, request):
        call = self.msgpack.decode(request.inputs()[0].as_numpy().tobytes())
        if call["type"] == "Generate":
            self.series += 1
            reply = [self.series, 0, True, [[call["id"], self.delta(call["request"])]]]
        else:
            reply = self.card if call["type"] == "Describe" else {}
        content = np.frombuffer(self.msgpack.encode(reply), np.uint8)
        return triton.InferenceResponse([triton.Tensor("llmserve_response", content)])

    def delta(self, request):
        if kind := FAILURES.get(request.get("sampling", {}).get("seed")):
            message = json.dumps(request, default=bytes.hex, sort_keys=True)
            return [[], None, None, {"kind": kind, "message": message, "param": "messages"}]
        # It ignores any grammar, so a reply to a schema is invalid.
        return [[70, *self.card["end_tokens"]], "stop"]

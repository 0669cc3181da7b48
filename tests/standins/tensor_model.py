"""This Python model does as its input says, to show how each outcome reaches a client."""

import json
import time

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests):
        return list(map(respond, requests))


def respond(request):
    command = request.inputs()[0].as_numpy().item().decode()
    if command == "raise":
        raise ValueError("a secret")
    if command == "fail":
        return triton.InferenceResponse(error=triton.TritonError("out of paper"))
    if command == "hang":
        time.sleep(30)
    received = {
        "parameters": json.loads(request.parameters()),
        "sequence": request.correlation_id(),
    }
    return triton.InferenceResponse(
        [triton.Tensor("received", np.array([json.dumps(received)], object))]
    )

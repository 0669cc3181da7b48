"""A Python model that does as its input says, to show how each outcome reaches a client."""

import json
import time

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests):
        return list(map(respond, requests))


def respond(request):
    order = request.inputs()[0].as_numpy().item().decode()
    if order == "raise":
        raise ValueError("a secret")
    if order == "fail":
        return triton.InferenceResponse(error=triton.TritonError("out of paper"))
    if order == "hang":
        time.sleep(30)
    told = {"parameters": json.loads(request.parameters()), "sequence": request.correlation_id()}
    return triton.InferenceResponse([triton.Tensor("told", np.array([json.dumps(told)], object))])

"""Calls tensor models through tritonclient, as its users do."""

import numpy as np
from tritonclient.http import InferenceServerClient, InferInput
from tritonclient.utils import np_to_triton_dtype

from tests.e2e.harness import KEY


def auth():
    """Returns a new dictionary each time, because tritonclient adds its own headers to it."""
    return {"authorization": f"Bearer {KEY}"}


def client(server, **options):
    return InferenceServerClient(server.url.removeprefix("http://"), **options)


def tensors(binary=True, **arrays):
    return [
        InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a, binary)
        for name, a in arrays.items()
    ]


def infer(server, model, version="", **arrays):
    with client(server) as triton:
        return triton.infer(model, tensors(**arrays), version, headers=auth())


def factor(server, model, version=""):
    """Returns the number by which a model from `write_multiplier` multiplies its input."""
    return infer(server, model, version, x=np.ones((1, 2), "f")).as_numpy("y")[0, 0]


def send_command(server, text, **fields):
    """Sends a command to the model of tests/standins/tensor_model.py."""
    body = {"inputs": [{"name": "command", "shape": [1], "datatype": "BYTES", "data": [text]}]}
    return server.http.post("/v2/models/scripted/infer", json=body | fields)

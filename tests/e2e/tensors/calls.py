"""tritonclient, as its users call it."""

import numpy as np
from tritonclient.http import InferenceServerClient, InferInput
from tritonclient.utils import np_to_triton_dtype

from tests.e2e.harness import KEY


def keyed():
    """New each time, because tritonclient adds its own headers to it."""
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
        return triton.infer(model, tensors(**arrays), version, headers=keyed())


def factor(server, model, version=""):
    """Of a model that multiplies."""
    return infer(server, model, version, x=np.ones((1, 2), "f")).as_numpy("y")[0, 0]


def order(server, text, **fields):
    """For tests/standins/tensor_model.py."""
    body = {"inputs": [{"name": "order", "shape": [1], "datatype": "BYTES", "data": [text]}]}
    return server.http.post("/v2/models/scripted/infer", json=body | fields)

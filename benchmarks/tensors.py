"""Measures what dynamic batching gains, and compares an ensemble with one BLS model."""

import tempfile
import time
from functools import partial
from importlib.resources import files
from pathlib import Path

import numpy as np
import uvloop
from tritonclient.http import InferenceServerClient

from benchmarks import servers
from benchmarks.load import burst, post
from benchmarks.report import Bench, ratios
from benchmarks.servers import Running
from tests.e2e.tensors.calls import tensors
from tests.networks import package, write_perceptron, write_vision


def batching(bench: Bench) -> None:
    """Uses a perceptron whose 17 MB of weights take longer to read than to apply to one row."""
    flags = {"with": (), "without": ("--no-dynamic-batching",)}
    with tempfile.TemporaryDirectory() as folder:
        source = write_perceptron(Path(folder, "m.onnx"), 256, 16384, 10)
        for name, own in flags.items():
            package("onnx", source, Path(folder, "models"), name, "--max-batch-size", 32, *own)
        with servers.llmserve("--model-repository", Path(folder, "models")) as server:
            rate = partial(_rate, server, 32, 100, x=np.ones((1, 256), "f"))
            rates = bench.in_turns({name: partial(rate, name) for name in flags})
    for name, samples in rates.items():
        bench.show(f"Requests per second from 32 clients, {name} dynamic batching", samples)
    bench.show("with ÷ without", ratios(*rates.values()))


def pipelines(bench: Bench) -> None:
    image = np.array([(files("skimage.data") / "rocket.jpg").read_bytes()], object)
    models = {"BLS": "vision", "ensemble": "steps"}
    with tempfile.TemporaryDirectory() as folder:
        write_vision(repository := Path(folder, "models"), "resnet")
        with servers.llmserve("--model-repository", repository) as server:
            for clients in (1, 8):
                rate = partial(_rate, server, clients, 80 // clients, image=image)
                rates = bench.in_turns({name: partial(rate, m) for name, m in models.items()})
                for name, samples in rates.items():
                    bench.show(f"Images classified per second, {clients} at once: {name}", samples)
                bench.show("BLS ÷ ensemble", ratios(*rates.values()))


def _rate(server: Running, clients: int, count: int, model: str, **arrays: np.ndarray) -> float:
    body, length = InferenceServerClient.generate_request_body(tensors(**arrays))
    request = post(f"/v2/models/{model}/infer", body, f"inference-header-content-length: {length}")
    uvloop.run(burst(server.url, lambda _: request, clients))
    start = time.monotonic()
    uvloop.run(burst(server.url, lambda _: request, clients, count))
    return clients * count / (time.monotonic() - start)

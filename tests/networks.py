"""Small models for the tests and benchmarks, and the vision example's repository."""

import shutil
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser
from typer.testing import CliRunner

from llmserve.cli.main import app

ROOT = Path(__file__).parents[1]
VISION = ROOT / "model_repo/vision"


def write_onnx(path, text, **weights):
    """`text` is a graph in ONNX's own syntax."""
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in weights.items())
    onnx.save(model, path)
    return path


def write_perceptron(path, inputs=8, hidden=16, outputs=3):
    chance = np.random.default_rng(0)
    a, b = (chance.normal(size=s).astype("f") for s in ((inputs, hidden), (hidden, outputs)))
    graph = f"""perceptron (float[N, {inputs}] x) => (float[N, {outputs}] y, int64[N] best) {{
        h = MatMul(x, a)
        r = Relu(h)
        y = MatMul(r, b)
        best = ArgMax<axis = 1, keepdims = 0>(y)
    }}"""
    return write_onnx(path, graph, a=a, b=b)


def write_multiplier(path, factor, takes="x", gives="y", width=2):
    signature = f"(float[N, {width}] {takes}) => (float[N, {width}] {gives})"
    graph = f"multiplier {signature} {{ {gives} = Mul({takes}, factor) }}"
    return write_onnx(path, graph, factor=np.array(factor, "f"))


def package(kind, source, repository, name, *flags, status=0):
    """In this process, which is much quicker than a command."""
    where = ("--name", name, "--model-repository", repository)
    result = CliRunner().invoke(
        app, ["package", kind, *map(str, (source, *where, *flags))], catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    return result.output


def write_vision(repository, *networks):
    """The BLS model, and beside it the same classification as an ensemble called `steps`."""
    from examples.vision.export import export

    shutil.copytree(VISION, repository / "vision")
    for network in networks:
        export(network, repository)
    steps = {
        "prepare": ("image:BYTES:1", "pixels:FP32:1,3,224,224"),
        "name": ("logits:FP32:1,1000", "result:BYTES:1"),
    }
    for name, (takes, gives) in steps.items():
        source = shutil.copytree(VISION / "1", repository.with_name(f"{name}-source"))
        shutil.copy(ROOT / f"examples/vision/steps/{name}.py", source / "model.py")
        flags = ("--input", takes, "--output", gives, "--instances", 2)
        package("python", source, repository, name, *flags)
    package("ensemble", ROOT / "examples/vision/steps/pipeline.yaml", repository, "steps")

"""Tests `llmserve package` on tensor models and ensembles."""

import contextlib
import shutil

import numpy as np
import onnx
import pytest
import torch
import xgboost
from hypothesis import given
from hypothesis import strategies as st

from llmserve.doctor.examination import examine_leftovers, examine_models
from llmserve.doctor.machine import Machine
from llmserve.errors import RepositoryError
from llmserve.packaging.tensor_models.saved_model import read_saved_model
from llmserve.repository.reader import StoredModel
from llmserve.triton.declared import inputs_of, outputs_of
from tests.networks import ROOT, package, write_multiplier, write_onnx, write_perceptron
from tests.standins import layout

SAVED_MODEL = ROOT / "tests/fixtures/saved_model"
TENSORS = ("--input", "x:FP32:-1,8", "--output", "y:fp32:[-1, 3]")


@pytest.fixture
def repository(tmp_path):
    return tmp_path / "models"


@pytest.fixture
def perceptron(tmp_path):
    return write_perceptron(tmp_path / "perceptron.onnx")


def config(repository, name="m"):
    return StoredModel.read(repository / name).config


def forms(repository, name="m"):
    found = config(repository, name)
    return [{t.name: t.form for t in read(found).values()} for read in (inputs_of, outputs_of)]


def refused(kind, source, repository, *flags, name="m"):
    before = set(repository.parent.rglob("*"))
    output = package(kind, source, repository, name, *flags, status=1)
    assert set(repository.parent.rglob("*")) - {repository} == before - {repository}
    return output


def test_onnx_describes_its_own_tensors_and_is_not_batched_unasked(
    perceptron, repository, monkeypatch
):
    monkeypatch.setenv("TRITON_MAX_BATCH_SIZE", "64")
    assert "warning" not in package("onnx", perceptron, repository, "m")
    assert forms(repository) == [{"x": "FP32 [-1, 8]"}, {"y": "FP32 [-1, 3]", "best": "INT64 [-1]"}]
    written = config(repository)
    assert (written.backend, written.max_batch_size) == ("onnxruntime", 0)
    assert not written.HasField("dynamic_batching")
    assert (repository / "m/1/model.onnx").read_bytes() == perceptron.read_bytes()


def test_scheduling_flags(perceptron, repository):
    flags = (
        "--max-batch-size 16 --preferred-batch-size 8 --preferred-batch-size 4 --preserve-ordering"
        " --max-queue-delay-ms 0.5 --instances 3 --instance-kind gpu --version-policy specific:1,2"
        " --engine-arg intra_op_thread_count=1"
    )
    package("onnx", perceptron, repository, "m", *flags.split())
    written = config(repository)
    assert " ".join(str(written.dynamic_batching).split()) == (
        "preferred_batch_size: 4 preferred_batch_size: 8"
        " max_queue_delay_microseconds: 500 preserve_ordering: true"
    )
    assert " ".join(str(written.instance_group[0]).split()) == "count: 3 kind: KIND_GPU"
    assert (written.max_batch_size, written.version_policy.specific.versions) == (16, [1, 2])
    assert written.parameters["intra_op_thread_count"].string_value == "1"
    assert [(list(o.dims), o.HasField("reshape")) for o in written.output] == [
        ([3], False),
        ([1], True),
    ]


def test_flags_narrow_a_shape_and_choose_outputs(perceptron, repository):
    package("onnx", perceptron, repository, "m", "--input", "x:FP32:5,-1", "--output", "y:FP32:5,3")
    assert forms(repository) == [{"x": "FP32 [5, 8]"}, {"y": "FP32 [5, 3]"}]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--input x:FP16:-1,8", "the input 'x' is FP32 [-1, 8], not FP16 [-1, 8]"),
        ("--output z:FP32:1", "no output 'z', only: y, best"),
        ("--input x", "must be NAME:TYPE:SHAPE"),
        ("--input x:FLOAT:1", "the types are BOOL"),
        ("--input x:FP32:2,8 --max-batch-size 4", "'x' is FP32 [2, 8], so it cannot be batched"),
        ("--preferred-batch-size 2", "need --max-batch-size"),
        ("--max-batch-size 2 --preferred-batch-size 4", "is above --max-batch-size"),
        ("--max-batch-size 2 --max-queue-delay-ms nan", "from 0 to an hour"),
        ("--instance-kind tpu", "auto, cpu, gpu or model"),
        ("--precision fp16", "--precision does not apply to an ONNX model"),
        ("--tokenizer t", "--tokenizer does not apply"),
        ("--catalog c.csv", "only to language models"),
    ],
)
def test_flags_that_cannot_be_honoured(perceptron, repository, flags, message):
    assert message in refused("onnx", perceptron, repository, *flags.split())


def test_a_name_must_fit_in_a_url(perceptron, repository):
    assert "--name goes in URLs" in refused("onnx", perceptron, repository, name="a/b")


def test_an_output_that_is_no_tensor_can_be_left_out(tmp_path, repository):
    graph = (
        "g (float[2] x) => (float[2] y, seq(float[2]) s) { y = Neg(x) s = SequenceConstruct(x) }"
    )
    source = write_onnx(tmp_path / "m.onnx", graph)
    output = refused("onnx", source, repository)
    assert "the output 's' has a type that Triton cannot carry" in output
    package("onnx", source, repository, "m", "--output", "y:FP32:2")


def test_external_weights_come_along_or_are_missed(perceptron, repository):
    external = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(onnx.load(perceptron), perceptron, **external)
    package("onnx", perceptron, repository, "m")
    packaged = onnx.load(repository / "m/1/model.onnx/model.onnx")
    assert len(packaged.graph.initializer[0].raw_data) == 512

    perceptron.with_name("weights.bin").write_bytes(b"short")
    assert "exceeds available data (5 bytes" in refused("onnx", perceptron, repository)
    perceptron.with_name("weights.bin").unlink()
    assert "weights.bin" in refused("onnx", perceptron, repository)


def test_a_version_with_other_tensors_keeps_the_policy(tmp_path, perceptron, repository):
    package("onnx", perceptron, repository, "m")
    package("onnx", perceptron, repository, "m")
    package("onnx", write_multiplier(tmp_path / "other.onnx", 2), repository, "m")
    assert sorted(path.name for path in repository.glob("[!.]*")) == ["m", "m@3"]
    assert StoredModel.read(repository / "m@3").policy == "latest"


def whole_file(kind, folder):
    if kind == "onnx":
        return write_perceptron(folder / "m.onnx")
    if kind == "torchscript":
        torch.jit.save(torch.jit.trace(torch.nn.Linear(8, 3), torch.zeros(1, 8)), folder / "m.pt")
        return folder / "m.pt"
    if kind == "savedmodel":
        return shutil.copytree(SAVED_MODEL, folder / "saved") / "saved_model.pb"
    if kind == "xgboost":
        rows = xgboost.DMatrix(np.eye(4), label=[0, 1, 0, 1])
        xgboost.train({}, rows, 1).save_model(folder / "m.json")
        return folder / "m.json"
    (folder / "m.py").write_text(
        "class TritonPythonModel:\n    def execute(self, requests):\n        ..."
    )
    return folder / "m.py"


@pytest.mark.parametrize("kind", ["onnx", "torchscript", "savedmodel", "xgboost", "python"])
@pytest.mark.parametrize("damage", ["empty", "halved", "pointer", "missing"])
def test_a_corrupt_file_leaves_nothing(tmp_path, repository, kind, damage):
    file = whole_file(kind, tmp_path)
    content = {
        "halved": file.read_bytes()[: file.stat().st_size // 2],
        "pointer": b"version https://git-lfs.github.com/spec/v1\n",
    }.get(damage, b"")
    file.unlink() if damage == "missing" else file.write_bytes(content)
    flags = TENSORS if kind in ("torchscript", "python") else ()
    output = refused(kind, file.parent if kind == "savedmodel" else file, repository, *flags)
    assert file.name in output
    assert output.count("\n") == 1


def test_trees_past_the_best_are_pointed_out(tmp_path, repository):
    rows = xgboost.DMatrix(np.eye(4), label=[0, 1, 0, 1])
    unlike = [(xgboost.DMatrix(np.eye(4), label=[1, 0, 1, 0]), "unseen")]
    xgboost.train({}, rows, 9, evals=unlike, early_stopping_rounds=2).save_model(
        tmp_path / "m.json"
    )
    assert "save booster[:1]" in package("xgboost", tmp_path / "m.json", repository, "m")


@pytest.mark.parametrize("objective", ["multi:softmax", "multi:softprob"])
def test_a_classifier_has_the_threshold_that_fil_requires(tmp_path, repository, objective):
    rows = xgboost.DMatrix(np.eye(4), label=[0, 1, 2, 1])
    xgboost.train({"objective": objective, "num_class": 3}, rows, 1).save_model(tmp_path / "m.json")
    package("xgboost", tmp_path / "m.json", repository, "m")
    parameters = StoredModel.read(repository / "m").parameters
    assert (parameters["is_classifier"], parameters["threshold"]) == ("true", "0.5")


def test_a_script_brings_its_requirements(tmp_path, repository):
    (tmp_path / "requirements.txt").write_text("six")
    package("python", whole_file("python", tmp_path), repository, "m", *TENSORS)
    assert (repository / "m/1/requirements.txt").read_text() == "six"


def test_torchscript_needs_flags_and_nvidias_image(tmp_path, repository):
    source = whole_file("torchscript", tmp_path)
    assert "give --input and --output" in refused("torchscript", source, repository)
    output = package("torchscript", source, repository, "m", *TENSORS)
    assert "no 'pytorch' backend: serve it in NVIDIA's image tritonserver:YY.MM-py3" in output
    assert torch.jit.load(repository / "m/1/model.pt")(torch.zeros(2, 8)).shape == (2, 3)

    torch.save(torch.nn.Linear(8, 3).state_dict(), source)
    assert "torch.jit.save" in refused("torchscript", source, repository, *TENSORS)


def test_a_saved_model_describes_its_own_tensors(repository):
    output = package("savedmodel", SAVED_MODEL, repository, "m", "--max-batch-size", 4)
    assert "tritonserver:25.02-py3" in output
    assert forms(repository) == [
        {"features": "FP32 [-1, 8]", "name": "BYTES [-1, 1]"},
        {"length": "INT32 [-1, 1]", "scores": "FP32 [-1, 3]"},
    ]
    assert (repository / "m/1/model.savedmodel/saved_model.pb").exists()


@given(st.integers(0, 10**6), st.binary(min_size=1, max_size=4))
def test_a_damaged_saved_model_raises_nothing_unexpected(tmp_path_factory, place, noise):
    content, folder = (SAVED_MODEL / "saved_model.pb").read_bytes(), tmp_path_factory.getbasetemp()
    at = content.rindex(b"serving_default\x12") + place % 250
    (folder / "saved_model.pb").write_bytes(content[:at] + noise + content[at + len(noise) :])
    with contextlib.suppress(RepositoryError):
        assert len(read_saved_model(folder, "serving_default")[0]) <= 2


def test_trtexec_is_given_the_batchs_range(perceptron, repository):
    flags = ("--max-batch-size", 16, "--preferred-batch-size", 8, "--precision=fp16", "--dry-run")
    output = package("tensorrt", perceptron, repository, "m", *flags, "--engine-arg", "noTF32=true")
    assert output.splitlines()[-1] == (
        f"trtexec --onnx={perceptron} --saveEngine=model.plan --minShapes=x:1x8 --optShapes=x:8x8"
        " --maxShapes=x:16x8 --noTF32 --fp16 --skipInference"
    )
    assert not repository.exists()
    assert "lacks trtexec: run this in" in refused("tensorrt", perceptron, repository, *flags[:2])
    assert "needs a range for 'x'" in refused("tensorrt", perceptron, repository)


def test_int8_needs_its_scales(tmp_path, perceptron, repository):
    flags = ("--max-batch-size", 4, "--precision", "int8", "--dry-run")
    assert "makes up its scales" in refused("tensorrt", perceptron, repository, *flags)
    assert "cannot set int8" in refused(
        "tensorrt", perceptron, repository, *flags[:2], "--engine-arg", "int8=true"
    )
    (cache := tmp_path / "scales.cache").touch()
    output = package("tensorrt", perceptron, repository, "m", *flags, "--calibration-data", cache)
    assert f"--calib={cache} --int8 --fp16" in output


def test_tensorrt_11_is_given_no_precision_flags(tmp_path, perceptron, repository, monkeypatch):
    def install(version):
        banner = f"&&&& RUNNING TensorRT.trtexec [TensorRT v{version}] [b48] # trtexec"
        layout.write_script(tmp_path / "trtexec", "echo", banner)

    def flags(precision):
        return "--max-batch-size", 4, "--precision", precision, "--dry-run"

    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    graph = "g (float[N, 2] x) => (float[N, 2] y)"
    graph += "{ q = QuantizeLinear(x, scale) y = DequantizeLinear(q, scale) }"
    quantized = write_onnx(tmp_path / "q.onnx", graph, scale=np.array(0.1, np.float32))
    (cache := tmp_path / "scales.cache").touch()
    for version in ("8601", "101401"):
        install(version)
        assert "--int8 --fp16" in package("tensorrt", quantized, repository, "m", *flags("int8"))

    install("110300")
    command = package("tensorrt", quantized, repository, "m", *flags("int8"))
    assert command.endswith("--maxShapes=x:4x2 --skipInference\n")
    assert "onnx.autocast" in refused("tensorrt", perceptron, repository, *flags("fp16"))
    calibrated = (*flags("int8"), "--calibration-data", cache)
    assert "onnx.quantization" in refused("tensorrt", perceptron, repository, *calibrated)


@pytest.mark.parametrize("status", [0, 1])
def test_a_plan_appears_only_if_trtexec_succeeds(
    tmp_path, perceptron, repository, monkeypatch, status
):
    (tmp_path / "trtexec").write_text(f"#!/bin/sh\necho ftrt > model.plan; exit {status}")
    (tmp_path / "trtexec").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    package("tensorrt", perceptron, repository, "m", "--max-batch-size", 4, status=status)
    assert len(list(tmp_path.rglob("model.plan"))) == 1 - status
    if not status:
        package("tensorrt", repository / "m/1/model.plan", repository, "built", *TENSORS)
        assert config(repository, "built").backend == config(repository).backend == "tensorrt"


@pytest.fixture
def chain(tmp_path, repository):
    for name, tensors, batch_size in (
        ("a", ("x", "y", 2), 8),
        ("b", ("y", "no", 2), 4),
        ("wide", ("y", "z", 3), 4),
    ):
        source = write_multiplier(tmp_path / "m.onnx", 2, *tensors)
        package("onnx", source, repository, name, "--max-batch-size", batch_size)
    graph = "g (int64[N, 2] y) => (int64[N, 2] z) { z = Neg(y) }"
    package("onnx", write_onnx(tmp_path / "m.onnx", graph), repository, "whole")

    def write(steps, inputs="[x]", outputs="[no]"):
        (tmp_path / "p.yaml").write_text(f"inputs: {inputs}\nsteps: {steps}\noutputs: {outputs}")
        return tmp_path / "p.yaml"

    return write


def test_the_doctor_knows_what_an_ensemble_needs(tmp_path, chain, repository):
    package("ensemble", chain("[{model: a, version: 1}, {model: b}]"), repository, "m")
    package(
        "onnx", write_multiplier(tmp_path / "m.onnx", 3), repository, "a", "--max-batch-size", 8
    )
    package("onnx", tmp_path / "m.onnx", repository, "b")
    (finding,) = examine_models([repository / "m"], Machine.detect(None))
    assert "'a' no longer loads version 1" in finding.message
    assert list(examine_leftovers(repository)) == []


def test_an_ensemble_joins_tensors_by_name(chain, repository):
    steps = "[{model: a, inputs: {x: in}, version: 1}, {model: b}]"
    package("ensemble", chain(steps, "[in]", "[y, no]"), repository, "m")
    assert forms(repository) == [
        {"in": "FP32 [-1, 2]"},
        {"y": "FP32 [-1, 2]", "no": "FP32 [-1, 2]"},
    ]
    written = config(repository)
    assert written.max_batch_size == 4
    assert [
        (step.model_name, step.model_version, dict(step.input_map), dict(step.output_map))
        for step in written.ensemble_scheduling.step
    ] == [("a", 1, {"x": "in"}, {"y": "y"}), ("b", -1, {"y": "y"}, {"no": "no"})]


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        (
            ["[{model: a}, {model: wide}]"],
            "step 2 (wide) takes 'y' as FP32 [-1, 3], but step 1 (a) gives 'y' as FP32 [-1, 2]",
        ),
        (["[{model: a}, {model: whole}]"], "takes 'y' as INT64 [-1, 2], but step 1 (a) gives"),
        (["[{model: b}, {model: a}]"], "step 1 (b) needs 'y', but before it there is only: x"),
        (["[{model: a, inputs: {xx: x}}]"], "step 1 (a) has no input 'xx', only: x"),
        (["[{model: a}, {model: a}]"], "step 2 (a) gives a second 'y'"),
        (["[{model: a}]"], "no step gives the output 'no', only: y"),
        (["[{model: a}, {model: b}]", "[x, spare]"], "no step takes the input 'spare'"),
        (["[{model: a}, {model: b}]", "[x]", "[y]"], "nothing uses any output of 'b'"),
        (["[{model: c}]"], "has no model 'c'"),
        (["[{model: m}]"], "cannot be a step of itself"),
        (["[{model: a, version: 2}]"], "'a' has no version 2"),
        (["[{modle: a}]"], "steps, 1, modle: there is no such key"),
        (["[{model: a, model: b}]"], "line 2: 'model' is set twice"),
    ],
)
def test_a_mismatch_between_steps_is_named(chain, repository, pipeline, message):
    assert message in refused("ensemble", chain(*pipeline), repository)

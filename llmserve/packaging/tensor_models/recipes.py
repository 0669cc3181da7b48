"""A recipe for each format. Each targets Triton's own backend for it."""

import ast
import json
import re
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig

from llmserve.packaging.options import PackageOptions
from llmserve.packaging.steps import Copy, CopyFile, Step
from llmserve.packaging.tensor_models.config import (
    SCHEDULING_FLAGS,
    Interface,
    config_for,
    from_file,
    from_flags,
)
from llmserve.packaging.tensor_models.libraries import corrupt, library
from llmserve.packaging.tensor_models.onnx_file import read_onnx
from llmserve.packaging.tensor_models.saved_model import read_saved_model
from llmserve.packaging.tensor_models.trtexec import PLAN, build_plan
from llmserve.packaging.writer import Contents, Recipe
from llmserve.repository.errors import RepositoryError
from llmserve.repository.layout import CONFIG
from llmserve.triton.declared import ANY, Declared
from llmserve.triton.stub_startup import REQUIREMENTS

_FLAGS = (*SCHEDULING_FLAGS, "input", "output", "engine_arg")
_ROWS_AT_ONCE = 4096


def onnx_recipe(options: PackageOptions) -> Recipe:
    options.allow_only("an ONNX model", *_FLAGS)
    found = read_onnx(path := _file(options))
    copies = [CopyFile(path, "model.onnx")]
    if found.external:  # Triton takes a folder in place of the file.
        beside = [CopyFile(path.parent / name, f"model.onnx/{name}") for name in found.external]
        copies = [CopyFile(path, "model.onnx/model.onnx"), *beside]
    interface = from_file(found.inputs, found.outputs, options)
    return _recipe(
        copies, config_for(options, interface, _parameters(options), backend="onnxruntime")
    )


def tensorrt_recipe(options: PackageOptions) -> Recipe:
    if _start(path := _file(options))[:4] in (b"ftrt", b"ptrt"):
        options.allow_only("a built plan", *SCHEDULING_FLAGS, "input", "output")
        config = config_for(options, from_flags(options), backend="tensorrt")
        return _recipe([CopyFile(path, PLAN)], config)
    if path.suffix != ".onnx":
        raise corrupt(path, "TensorRT plan", "it does not start as one does, nor is it named .onnx")
    options.allow_only("a TensorRT model", *_FLAGS, "precision", "calibration_data")
    found = read_onnx(path)
    interface = from_file(found.inputs, found.outputs, options)
    config = config_for(options, interface, backend="tensorrt")
    command, missing = build_plan(path, found, interface, options)
    advice = (
        "run this in NVIDIA's tritonserver:YY.MM-py3 image, on the kind of GPU that will serve it"
    )
    return _recipe([command], config)._replace(missing=missing, advice=advice)


def torchscript_recipe(options: PackageOptions) -> Recipe:
    options.allow_only("a TorchScript model", *_FLAGS)
    try:
        with zipfile.ZipFile(path := _file(options)) as archive:
            if damaged := archive.testzip():
                raise corrupt(path, "TorchScript archive", f"{damaged} is damaged")
            if not any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise corrupt(path, "TorchScript archive", "save it with torch.jit.save")
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise corrupt(path, "TorchScript archive", error) from error
    config = config_for(options, from_flags(options), _parameters(options), backend="pytorch")
    return _recipe([CopyFile(path, "model.pt")], config)


def saved_model_recipe(options: PackageOptions) -> Recipe:
    options.allow_only("a SavedModel", *_FLAGS)
    folder, parameters = Path(options.source).expanduser().absolute(), _parameters(options)
    found = read_saved_model(folder, parameters.get("TF_SIGNATURE_DEF", "serving_default"))
    names = {"backend": "tensorflow", "platform": "tensorflow_savedmodel"}
    config = config_for(options, from_file(*found, options), parameters, **names)
    return _recipe([Copy(str(folder), "model.savedmodel")], config)


def xgboost_recipe(options: PackageOptions) -> Recipe:
    options.allow_only("an XGBoost model", *SCHEDULING_FLAGS)
    path, xgboost = _file(options), library("xgboost")
    if not (start := _start(path)).startswith(b"{"):
        raise corrupt(path, "XGBoost model", "save it with save_model(), as .json or .ubj")
    try:
        booster = xgboost.Booster(model_file=bytearray(path.read_bytes()))
    except ValueError as error:
        raise corrupt(path, "XGBoost model", re.sub(r"^\[.*?\] \S+ ", "", str(error))) from error
    learner = json.loads(booster.save_config())["learner"]
    if learner["gradient_booster"]["name"] == "gblinear":
        raise RepositoryError(f"{path} is a linear model, and Triton's FIL backend takes trees")
    sizes = learner["learner_model_param"]
    classes, targets = int(sizes["num_class"]), int(sizes.get("num_target", 1))
    gives_scores = classes > 1 and learner["objective"]["name"] != "multi:softmax"
    interface = Interface(
        [Declared("input__0", "FP32", (ANY, booster.num_features()))],
        [Declared("output__0", "FP32", (ANY, classes if gives_scores else targets))],
    )
    form = "json" if start[1:].lstrip().startswith(b'"') else "ubj"
    parameters = {
        "model_type": f"xgboost_{form}",
        # The first name is from release 25.09 on, and the second from before.
        **dict.fromkeys(["is_classifier", "output_class"], json.dumps(classes > 1)),
        "predict_proba": json.dumps(gives_scores),
    }
    options = replace(options, max_batch_size=options.max_batch_size or _ROWS_AT_ONCE)
    config = config_for(options, interface, parameters, backend="fil")
    recipe = _recipe([CopyFile(path, f"xgboost.{form}")], config)
    if 0 < (best := int(booster.attr("best_iteration") or -1) + 1) < booster.num_boosted_rounds():
        advice = f"to agree with scikit-learn's predict, save booster[:{best}]"
        return recipe._replace(warnings=[f"it stopped early, but all its trees are used: {advice}"])
    return recipe


def python_recipe(options: PackageOptions) -> Recipe:
    options.allow_only("a Python model", *_FLAGS)
    source = Path(options.source).expanduser().absolute()
    if (source / CONFIG).exists():
        raise RepositoryError(f"{source} has a {CONFIG} already: copy it into the repository")
    script = source / "model.py" if source.is_dir() else source
    try:
        code = ast.dump(ast.parse(script.read_bytes(), script.name))
    except (SyntaxError, ValueError) as error:
        raise corrupt(script, "Python file", error) from error
    if "'TritonPythonModel'" not in code:
        raise corrupt(script, "Python model", "it has no class TritonPythonModel")
    declares_its_own = "'auto_complete_config'" in code and not (options.input or options.output)
    interface = Interface((), ()) if declares_its_own else from_flags(options)
    copies: list[Step] = [
        Copy(str(source), ".") if source.is_dir() else CopyFile(script, "model.py")
    ]
    if source.is_file() and (requirements := source.with_name(REQUIREMENTS)).is_file():
        copies.append(CopyFile(requirements, REQUIREMENTS))
    return _recipe(copies, config_for(options, interface, _parameters(options), backend="python"))


def _recipe(steps: Sequence[Step], config: ModelConfig) -> Recipe:
    return Recipe(steps, lambda *_: Contents(config, {}))


def _parameters(options: PackageOptions) -> dict[str, str]:
    given = options.engine_arg.items()
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in given}


def _file(options: PackageOptions) -> Path:
    if not (path := Path(options.source).expanduser().absolute()).is_file():
        raise RepositoryError(f"there is no file {options.source}")
    return path


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)

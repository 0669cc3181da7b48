"""Makes a recipe for each format of tensor model, for Triton's own backend for that format."""

import ast
import json
import re
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from llmserve.errors import RepositoryError
from llmserve.packaging.options import PackageOptions
from llmserve.packaging.steps import CopyFile, CopyModel, Step
from llmserve.packaging.tensor_models.config import Interface, config_for, from_file, from_flags
from llmserve.packaging.tensor_models.libraries import import_extra, invalid_file
from llmserve.packaging.tensor_models.onnx_file import read_onnx
from llmserve.packaging.tensor_models.saved_model import read_saved_model
from llmserve.packaging.tensor_models.trtexec import PLAN, build_plan
from llmserve.packaging.writer import Contents, Recipe
from llmserve.repository.layout import CONFIG
from llmserve.triton.declared import ANY, TensorSpec
from llmserve.triton.stub_startup import REQUIREMENTS

_SCHEDULING_FLAGS = (
    *("no_dynamic_batching", "preferred_batch_size", "max_queue_delay_ms", "preserve_ordering"),
    *("instances", "instance_kind"),
)
_FLAGS = (*_SCHEDULING_FLAGS, "input", "output", "engine_arg")
_XGBOOST_MAX_BATCH_SIZE = 4096


def onnx_recipe(options: PackageOptions) -> Recipe:
    options.allow_only("an ONNX model", *_FLAGS)
    found = read_onnx(path := _file(options))
    copies = [CopyFile(path, "model.onnx")]
    if found.external:  # Triton takes a folder in place of the file.
        beside = [CopyFile(path.parent / name, f"model.onnx/{name}") for name in found.external]
        copies = [CopyFile(path, "model.onnx/model.onnx"), *beside]
    interface = from_file(found.inputs, found.outputs, options)
    return _recipe(options, copies, interface, backend="onnxruntime")


def tensorrt_recipe(options: PackageOptions) -> Recipe:
    if _header(path := _file(options))[:4] in (b"ftrt", b"ptrt"):
        options.allow_only("a built plan", *_SCHEDULING_FLAGS, "input", "output")
        return _recipe(options, [CopyFile(path, PLAN)], from_flags(options), backend="tensorrt")
    if path.suffix != ".onnx":
        raise invalid_file(path, "TensorRT plan", "it has no plan header, nor is it named .onnx")
    options.allow_only("a TensorRT model", *_FLAGS, "precision", "calibration_data")
    found = read_onnx(path)
    interface = from_file(found.inputs, found.outputs, options)
    # Here the engine arguments are trtexec's flags, and not parameters of the model.
    recipe = _recipe(replace(options, engine_arg={}), [], interface, backend="tensorrt")
    advice = "run this in NVIDIA's tritonserver:YY.MM-py3 image, on the kind of GPU that serves it"
    return recipe._replace(steps=[build_plan(path, found, interface, options)], advice=advice)


def torchscript_recipe(options: PackageOptions) -> Recipe:
    options.allow_only("a TorchScript model", *_FLAGS)
    try:
        with zipfile.ZipFile(path := _file(options)) as archive:
            if damaged := archive.testzip():
                raise invalid_file(path, "TorchScript archive", f"{damaged} is damaged")
            if not any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise invalid_file(path, "TorchScript archive", "save it with torch.jit.save")
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise invalid_file(path, "TorchScript archive", error) from error
    return _recipe(options, [CopyFile(path, "model.pt")], from_flags(options), backend="pytorch")


def saved_model_recipe(options: PackageOptions) -> Recipe:
    options.allow_only("a SavedModel", *_FLAGS)
    folder = Path(options.source).expanduser().absolute()
    signature = str(options.engine_arg.get("TF_SIGNATURE_DEF", "serving_default"))
    interface = from_file(*read_saved_model(folder, signature), options)
    names = {"backend": "tensorflow", "platform": "tensorflow_savedmodel"}
    return _recipe(options, [CopyModel(str(folder), "model.savedmodel")], interface, **names)


def xgboost_recipe(options: PackageOptions) -> Recipe:
    options.allow_only("an XGBoost model", *_SCHEDULING_FLAGS)
    path, xgboost = _file(options), import_extra("xgboost")
    if not (header := _header(path)).startswith(b"{"):
        raise invalid_file(path, "XGBoost model", "save it with save_model(), as .json or .ubj")
    try:
        booster = xgboost.Booster(model_file=bytearray(path.read_bytes()))
    except ValueError as error:
        reason = re.sub(r"^\[.*?\] \S+ ", "", str(error))  # It starts with a time and a file.
        raise invalid_file(path, "XGBoost model", reason) from error
    learner = json.loads(booster.save_config())["learner"]
    if learner["gradient_booster"]["name"] == "gblinear":
        raise RepositoryError(f"{path} is a linear model, and Triton's FIL backend takes trees")
    sizes = learner["learner_model_param"]
    classes, targets = int(sizes["num_class"]), int(sizes.get("num_target", 1))
    gives_scores = classes > 1 and learner["objective"]["name"] != "multi:softmax"
    interface = Interface(
        [TensorSpec("input__0", "FP32", (ANY, booster.num_features()))],
        [TensorSpec("output__0", "FP32", (ANY, classes if gives_scores else targets))],
    )
    form = "json" if header[1:].lstrip().startswith(b'"') else "ubj"
    parameters = {
        "model_type": f"xgboost_{form}",
        # FIL reads the first name from Triton 25.09 on, and the second before that.
        **dict.fromkeys(["is_classifier", "output_class"], classes > 1),
        "predict_proba": gives_scores,
        # FIL loads no classifier without this, though it reads it only for two classes.
        **({"threshold": 0.5} if classes > 1 else {}),
    }
    max_batch_size = options.max_batch_size or _XGBOOST_MAX_BATCH_SIZE
    options = replace(options, max_batch_size=max_batch_size, engine_arg=parameters)
    recipe = _recipe(options, [CopyFile(path, f"xgboost.{form}")], interface, backend="fil")
    if 0 < (best := int(booster.attr("best_iteration") or -1) + 1) < booster.num_boosted_rounds():
        advice = f"to agree with scikit-learn's predict, save booster[:{best}]"
        return recipe._replace(warnings=[f"training stopped early, but every tree runs: {advice}"])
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
        raise invalid_file(script, "Python file", error) from error
    if "'TritonPythonModel'" not in code:
        raise invalid_file(script, "Python model", "it has no class TritonPythonModel")
    declares_its_own = "'auto_complete_config'" in code and not (options.input or options.output)
    interface = Interface((), ()) if declares_its_own else from_flags(options)
    copies = [CopyModel(str(source), ".") if source.is_dir() else CopyFile(script, "model.py")]
    if source.is_file() and (requirements := source.with_name(REQUIREMENTS)).is_file():
        copies.append(CopyFile(requirements, REQUIREMENTS))
    return _recipe(options, copies, interface, backend="python")


def _recipe(
    options: PackageOptions, steps: Sequence[Step], interface: Interface, **fields: str
) -> Recipe:
    config = config_for(options, interface, **fields)
    return Recipe(steps, lambda *_: Contents(config))


def _file(options: PackageOptions) -> Path:
    if not (path := Path(options.source).expanduser().absolute()).is_file():
        raise RepositoryError(f"there is no file {options.source}")
    return path


def _header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)

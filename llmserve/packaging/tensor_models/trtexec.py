"""Makes the `trtexec` command that turns an ONNX model into a TensorRT plan."""

import re
import shutil
import subprocess
from pathlib import Path

from llmserve.errors import RepositoryError
from llmserve.packaging.options import PackageOptions
from llmserve.packaging.steps import Command
from llmserve.packaging.tensor_models.config import Interface
from llmserve.packaging.tensor_models.onnx_file import OnnxFile
from llmserve.triton.declared import ANY, TensorSpec

PLAN = "model.plan"

_IN_NVIDIAS_IMAGE = "/usr/src/tensorrt/bin"
# With INT8, a layer that cannot have it falls back to FP16.
_PRECISIONS = {None: (), "fp32": (), "fp16": ("--fp16",), "int8": ("--int8", "--fp16")}
_RESERVED_FLAGS = {"onnx", "saveEngine", "int8", "best"}
_RANGES = ("minShapes", "optShapes", "maxShapes")
# From this release on, a plan has the types of its ONNX file, and no flag changes them.
_STRONGLY_TYPED_SINCE = 11
# The first line of its help has, for release 10.14.1, `[TensorRT v101401]`.
_MAJOR_VERSION = re.compile(rb"\[TensorRT v(\d+)\d{4}\]")


def build_plan(
    source: Path, found: OnnxFile, interface: Interface, options: PackageOptions
) -> Command:
    if options.precision not in _PRECISIONS:
        raise RepositoryError("--precision must be fp32, fp16 or int8")
    if key := min(options.engine_arg.keys() & _RESERVED_FLAGS, default=None):
        raise RepositoryError(f"--engine-arg cannot set {key}: SOURCE and --precision decide it")
    tool = shutil.which("trtexec") or shutil.which("trtexec", path=_IN_NVIDIAS_IMAGE)
    precision = _PRECISIONS[options.precision]
    if precision and tool and _is_strongly_typed(tool):
        _check_has_precision(found, options)
        precision = ()
    flags = {"onnx": source, "saveEngine": PLAN, **_ranges(found, interface, options)}
    flags |= _calibration(found, options) | options.engine_arg
    words = (
        f"--{key}" if value is True else f"--{key}={value}"
        for key, value in flags.items()
        if value is not False
    )
    arguments = [tool or "trtexec", *words, *precision, "--skipInference"]
    return Command(arguments, missing=None if tool else "trtexec")


def _is_strongly_typed(tool: str) -> bool:
    version = _MAJOR_VERSION.search(subprocess.run([tool, "--help"], capture_output=True).stdout)
    return version is not None and int(version[1]) >= _STRONGLY_TYPED_SINCE


def _check_has_precision(found: OnnxFile, options: PackageOptions) -> None:
    """Raises `RepositoryError` if `--precision` asks trtexec to change the file's own types."""
    if options.precision == "int8" and found.is_quantized and not options.calibration_data:
        return
    module = "autocast" if options.precision == "fp16" else "quantization"
    raise RepositoryError(
        f"from release {_STRONGLY_TYPED_SINCE} on, TensorRT keeps the types of the ONNX file:"
        f" convert it with `python -m modelopt.onnx.{module}`, and package that without --precision"
    )


def _calibration(found: OnnxFile, options: PackageOptions) -> dict[str, Path]:
    if not (cache := options.calibration_data):
        if options.precision == "int8" and not found.is_quantized:
            raise RepositoryError(
                "--precision int8 needs a model that is quantised already, or a calibration cache"
                " as --calibration-data: without one, trtexec makes up its scales"
            )
        return {}
    if options.precision != "int8":
        raise RepositoryError("--calibration-data applies only with --precision int8")
    if not cache.is_file():
        raise RepositoryError(f"--calibration-data: there is no file {cache}")
    return {"calib": cache.absolute()}


def _ranges(found: OnnxFile, interface: Interface, options: PackageOptions) -> dict[str, str]:
    """Returns the shape ranges of dynamic inputs, for which trtexec would otherwise assume 1."""

    def is_dynamic(name: str) -> bool:
        in_file = found.inputs[name]
        return not isinstance(in_file, TensorSpec) or ANY in in_file.shape

    def shapes(batch: int) -> str:
        return ",".join(_shape(tensor, batch) for tensor in dynamic)

    dynamic = [tensor for tensor in interface.inputs if is_dynamic(tensor.name)]
    if not dynamic or options.engine_arg.keys() >= set(_RANGES):
        return {}
    largest = options.max_batch_size or 0
    batches = (min(1, largest), max(options.preferred_batch_size, default=largest), largest)
    return dict(zip(_RANGES, map(shapes, batches), strict=True))


def _shape(tensor: TensorSpec, batch: int) -> str:
    sizes = (batch, *tensor.shape[1:]) if batch else tensor.shape
    if ANY in sizes:
        raise RepositoryError(
            f"TensorRT needs a range for '{tensor.name}', which is {tensor.form}:"
            " use --max-batch-size and --input to fix its sizes,"
            f" or give {', '.join(_RANGES)} as --engine-arg"
        )
    name = f"'{tensor.name}'" if ":" in tensor.name else tensor.name
    return f"{name}:{'x'.join(map(str, sizes))}"

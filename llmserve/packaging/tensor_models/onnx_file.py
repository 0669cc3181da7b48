"""Reads the tensors of an ONNX file, and finds its external weights."""

from pathlib import Path
from typing import Any, NamedTuple

from llmserve.packaging.tensor_models.config import FileTensors, file_tensor
from llmserve.packaging.tensor_models.libraries import import_extra, invalid_file
from llmserve.triton.declared import DATATYPES

_TYPES = {name: name for name in DATATYPES} | {
    "FLOAT": "FP32",
    "FLOAT16": "FP16",
    "BFLOAT16": "BF16",
    "DOUBLE": "FP64",
    "STRING": "BYTES",
}


class OnnxFile(NamedTuple):
    inputs: FileTensors
    outputs: FileTensors
    external: list[str]
    """These files beside the model hold its weights."""
    is_quantized: bool


def read_onnx(path: Path) -> OnnxFile:
    onnx = import_extra("onnx")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        onnx.checker.check_model(path)  # This checks the external files too.
    except Exception as error:  # Both protobuf and ONNX's C++ code raise errors of their own.
        raise invalid_file(path, "ONNX model", error) from error

    def found(values: Any) -> FileTensors:
        return {value.name: _tensor(value, onnx) for value in values if value.name not in weights}

    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}  # Old exporters list these as inputs.
    is_quantized = any(node.op_type == "DequantizeLinear" for node in graph.node)
    return OnnxFile(found(graph.input), found(graph.output), _external(model), is_quantized)


def _tensor(value: Any, onnx: Any) -> Any:
    tensor = value.type.tensor_type
    shape = [dim.dim_value for dim in tensor.shape.dim] if tensor.HasField("shape") else None
    datatype = _TYPES.get(onnx.TensorProto.DataType.Name(tensor.elem_type))
    return file_tensor(value.name, datatype, shape)


def _external(message: Any) -> list[str]:
    """Returns the external files of all tensors, also in attributes, subgraphs and functions."""
    if place := {entry.key: entry.value for entry in getattr(message, "external_data", ())}:
        return [place["location"]]
    names: set[str] = set()
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                names.update(_external(child))
    return sorted(names)

"""What an ONNX file holds."""

from pathlib import Path
from typing import Any, NamedTuple

from llmserve.packaging.tensor_models.config import Found, found_tensor
from llmserve.packaging.tensor_models.libraries import corrupt, library
from llmserve.triton.declared import DATATYPES

_TYPES = {name: name for name in DATATYPES} | {
    "FLOAT": "FP32",
    "FLOAT16": "FP16",
    "BFLOAT16": "BF16",
    "DOUBLE": "FP64",
    "STRING": "BYTES",
}


class OnnxFile(NamedTuple):
    inputs: Found
    outputs: Found
    external: list[str]
    """The files beside it that hold its weights."""
    is_quantized: bool


def read_onnx(path: Path) -> OnnxFile:
    onnx = library("onnx")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        onnx.checker.check_model(path)  # Also that external files are whole, and in its folder.
    except Exception as error:  # protobuf's errors, and its own from C++.
        raise corrupt(path, "ONNX model", error) from error

    def found(values: Any) -> Found:
        return {each.name: _tensor(each, onnx) for each in values if each.name not in weights}

    graph = model.graph
    weights = {each.name for each in graph.initializer}  # Old exporters list these as inputs.
    is_quantized = any(node.op_type == "DequantizeLinear" for node in graph.node)
    return OnnxFile(found(graph.input), found(graph.output), _external(model), is_quantized)


def _tensor(value: Any, onnx: Any) -> Any:
    tensor = value.type.tensor_type
    shape = [dim.dim_value for dim in tensor.shape.dim] if tensor.HasField("shape") else None
    datatype = _TYPES.get(onnx.TensorProto.DataType.Name(tensor.elem_type))
    return found_tensor(value.name, datatype, shape)


def _external(message: Any) -> list[str]:
    """Tensors can be anywhere: in attributes, subgraphs and functions."""
    if place := {each.key: each.value for each in getattr(message, "external_data", ())}:
        return [place["location"]]
    names: set[str] = set()
    for field, value in message.ListFields():
        for child in (
            ([value] if hasattr(value, "ListFields") else value) if field.message_type else ()
        ):
            names.update(_external(child))
    return sorted(names)

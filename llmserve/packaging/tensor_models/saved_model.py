"""Reads a SavedModel's signature by protobuf field numbers, so that TensorFlow is not needed."""

from pathlib import Path
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from llmserve.errors import RepositoryError
from llmserve.packaging.tensor_models.config import FileTensors, file_tensor
from llmserve.packaging.tensor_models.libraries import invalid_file

# These are from saved_model.proto, meta_graph.proto, tensor_shape.proto and types.proto.
_META_GRAPHS, _SIGNATURES, _INPUTS, _OUTPUTS = 2, 5, 1, 2
_DTYPE, _SHAPE, _DIMS, _UNKNOWN_RANK, _SIZE = 2, 3, 2, 3, 1
_KEY, _VALUE = 1, 2
_TYPES = {
    1: "FP32",
    2: "FP64",
    3: "INT32",
    4: "UINT8",
    5: "INT16",
    6: "INT8",
    7: "BYTES",
    9: "INT64",
    10: "BOOL",
    17: "UINT16",
    19: "FP16",
    22: "UINT32",
    23: "UINT64",
}


def read_saved_model(folder: Path, signature: str) -> tuple[FileTensors, FileTensors]:
    if not (path := folder / "saved_model.pb").is_file():
        raise RepositoryError(f"{folder} is not a SavedModel: it has no {path.name}")
    try:
        graphs = _fields(path.read_bytes(), _META_GRAPHS)
        signatures = {k: v for graph in graphs for k, v in _map(graph, _SIGNATURES).items()}
        if signature not in signatures:
            raise RepositoryError(f"{path} has no signature '{signature}'")
        return _tensors(signatures[signature], _INPUTS), _tensors(signatures[signature], _OUTPUTS)
    except (DecodeError, TypeError, ValueError, AttributeError) as error:
        raise invalid_file(path, "SavedModel", error) from error


def _tensors(signature: bytes, number: int) -> FileTensors:
    found = {}
    for name, info in sorted(_map(signature, number).items()):
        shape = _field(info, _SHAPE, b"")
        sizes = [_field(dim, _SIZE, 0) for dim in _fields(shape, _DIMS)]
        signed = [size - 2**64 * (size >= 2**63) for size in sizes]
        datatype = _TYPES.get(_field(info, _DTYPE, 0))
        found[name] = file_tensor(name, datatype, None if _fields(shape, _UNKNOWN_RANK) else signed)
    return found


def _map(message: bytes, number: int) -> dict[str, bytes]:
    entries = _fields(message, number)
    return {_field(entry, _KEY, b"").decode(): _field(entry, _VALUE, b"") for entry in entries}


def _field(message: bytes, number: int, default: Any) -> Any:
    return [default, *_fields(message, number)][-1]


def _fields(message: bytes, number: int) -> list[Any]:
    fields = UnknownFieldSet(Empty.FromString(message))
    return [field.data for field in fields if field.field_number == number]

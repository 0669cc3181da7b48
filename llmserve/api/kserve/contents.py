"""Converts a tensor's data from and to JSON. A value is never rounded or cut to make it fit."""

import json
import math
import struct
from typing import Any

import numpy as np
from msgspec import Raw
from numpy.typing import NDArray
from tritonclient.utils import triton_to_np_dtype

from llmserve.protocol.errors import InvalidRequest
from llmserve.routing.tensor_model import Tensor

_LENGTH = struct.Struct("<I")
_SLICE_LENGTH = 2048
# The keys are values of numpy's `dtype.kind`.
_JSON_TYPES: dict[str, set[type]] = {
    "b": {bool},
    "i": {int},
    "u": {int},
    "f": {int, float},
    "O": {str},
}


def from_json(name: str, datatype: str, shape: tuple[int, ...], data: list[Any]) -> Tensor:
    """Builds a tensor from data that is either flat or nested to match `shape`."""
    if datatype == "BF16":
        raise InvalidRequest(f"The input {name!r} is BF16, which can only be sent as binary data.")
    given, dtype = np.array(data, object), np.dtype(triton_to_np_dtype(datatype))
    if given.shape not in (shape, (math.prod(shape),)):
        shapes = f"the shape {list(shape)}, but its data has the shape {list(given.shape)}"
        raise InvalidRequest(f"The input {name!r} has {shapes}.")
    values = given.ravel().tolist()
    if _JSON_TYPES[dtype.kind].issuperset(map(type, values)):
        if datatype == "BYTES":
            return Tensor.of(values, datatype, 1)._replace(shape=shape)
        if (array := _to_array_if_in_range(values, dtype)) is not None:
            return Tensor(datatype, shape, array.tobytes())
    raise InvalidRequest(f"The input {name!r} has a value that is not {datatype}.")


def from_binary(name: str, datatype: str, shape: tuple[int, ...], content: bytes) -> Tensor:
    count = math.prod(shape)
    if datatype == "BYTES":
        size = _size_of_strings(content, count)
    else:
        item_size = 2 if datatype == "BF16" else np.dtype(triton_to_np_dtype(datatype)).itemsize
        size = count * item_size
    if size != len(content):
        problem = f"has {len(content)} bytes, which do not match {datatype} {list(shape)}"
        raise InvalidRequest(f"The input {name!r} {problem}.")
    return Tensor(datatype, shape, content)


def to_json(name: str, tensor: Tensor) -> Raw:
    advice = 'ask for it with "binary_data": true'
    if tensor.datatype == "BF16":
        raise InvalidRequest(f"The output {name!r} is BF16: {advice}.")
    try:
        values = tensor.values()
        return _json_array([v.decode() for v in values] if tensor.datatype == "BYTES" else values)
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"The output {name!r} is not UTF-8 text: {advice}.") from error


def _json_array(values: list[Any]) -> Raw:
    """Encodes with `json`, which keeps NaN where msgspec writes null. Slices let go of the GIL."""
    slices = (values[at : at + _SLICE_LENGTH] for at in range(0, len(values), _SLICE_LENGTH))
    return Raw(f"[{','.join(json.dumps(part, separators=(',', ':'))[1:-1] for part in slices)}]")


def _to_array_if_in_range(values: list[Any], dtype: np.dtype[Any]) -> NDArray[Any] | None:
    if values and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if min(values) < limits.min or max(values) > limits.max:
            return None
    try:
        with np.errstate(over="ignore"):
            array = np.array(values, dtype)
    except OverflowError:
        return None
    return array if np.isfinite(array).all() else None


def _size_of_strings(content: bytes, count: int) -> int | None:
    """Returns the size of `count` length-prefixed strings, or None if `content` ends first."""
    end = 0
    for _ in range(count):
        if end + _LENGTH.size > len(content):
            return None
        end += _LENGTH.size + _LENGTH.unpack_from(content, end)[0]
    return end

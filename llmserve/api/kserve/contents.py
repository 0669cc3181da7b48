"""A tensor's content, from and to JSON. A value is never rounded or cut to make it fit."""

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
_SLICE = 2048
# By numpy's kind of type.
_JSON_TYPES: dict[str, set[type]] = {
    "b": {bool},
    "i": {int},
    "u": {int},
    "f": {int, float},
    "O": {str},
}


def from_json(name: str, datatype: str, shape: tuple[int, ...], data: list[Any]) -> Tensor:
    """`data` is flat, or nested as its shape is."""
    if datatype == "BF16":
        raise InvalidRequest(f"The input {name!r} is BF16, which can only be sent as binary data.")
    given, dtype = np.array(data, object), np.dtype(triton_to_np_dtype(datatype))
    if given.shape not in (shape, (math.prod(shape),)):
        found = list(given.shape)
        raise InvalidRequest(
            f"The input {name!r} has the shape {list(shape)}, but its data {found}."
        )
    values = given.ravel().tolist()
    if _JSON_TYPES[dtype.kind].issuperset(map(type, values)):
        if datatype == "BYTES":
            return Tensor.of(values, datatype, 1)._replace(shape=shape)
        if (array := _if_in_range(values, dtype)) is not None:
            return Tensor(datatype, shape, array.tobytes())
    raise InvalidRequest(f"The input {name!r} has a value that is not {datatype}.")


def from_binary(name: str, datatype: str, shape: tuple[int, ...], content: bytes) -> Tensor:
    count = math.prod(shape)
    if datatype == "BYTES":
        size = _size_of_strings(content, count)
    else:
        size = count * (
            2 if datatype == "BF16" else np.dtype(triton_to_np_dtype(datatype)).itemsize
        )
    if size != len(content):
        raise InvalidRequest(
            f"The input {name!r} has {len(content)} bytes, which are not {datatype} {list(shape)}."
        )
    return Tensor(datatype, shape, content)


def to_json(name: str, tensor: Tensor) -> Raw:
    advice = 'ask for it with "binary_data": true'
    if tensor.datatype == "BF16":
        raise InvalidRequest(f"The output {name!r} is BF16: {advice}.")
    try:
        values = tensor.values()
        return _array([each.decode() for each in values] if tensor.datatype == "BYTES" else values)
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"The output {name!r} is not UTF-8 text: {advice}.") from error


def _array(values: list[Any]) -> Raw:
    """msgspec would write NaN as null. json holds the GIL, so it is given a slice at a time."""
    slices = (values[at : at + _SLICE] for at in range(0, len(values), _SLICE))
    return Raw(f"[{','.join(json.dumps(each, separators=(',', ':'))[1:-1] for each in slices)}]")


def _if_in_range(values: list[Any], dtype: np.dtype[Any]) -> NDArray[Any] | None:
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
    """Each has its length before it."""
    end = 0
    for _ in range(count):
        if end + _LENGTH.size > len(content):
            return None
        end += _LENGTH.size + _LENGTH.unpack_from(content, end)[0]
    return end

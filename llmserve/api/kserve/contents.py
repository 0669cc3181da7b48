"""A tensor's content, from and to JSON. A value is never rounded or cut to make it fit."""

import json
import math
import struct
from typing import Any

import numpy as np
from msgspec import Raw
from tritonclient.utils import triton_to_np_dtype

from llmserve.generation.errors import InvalidRequest
from llmserve.serving.tensor_models import Tensor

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
    if not _JSON_TYPES[dtype.kind].issuperset(map(type, values)) or not _in_range(values, dtype):
        raise InvalidRequest(f"The input {name!r} has a value that is not {datatype}.")
    return Tensor.of(values, datatype, 1)._replace(shape=shape)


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


def _in_range(values: list[Any], dtype: np.dtype[Any]) -> bool:
    if not values or dtype.kind in "bO":
        return True
    if dtype.kind != "f":
        return bool(np.iinfo(dtype).min <= min(values) and max(values) <= np.iinfo(dtype).max)
    try:
        with np.errstate(over="ignore"):
            return bool(np.isfinite(np.array(values, dtype)).all())
    except OverflowError:
        return False


def _size_of_strings(content: bytes, count: int) -> int | None:
    """Each has its length before it."""
    end = 0
    for _ in range(count):
        if end + _LENGTH.size > len(content):
            return None
        end += _LENGTH.size + _LENGTH.unpack_from(content, end)[0]
    return end

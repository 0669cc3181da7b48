"""Tests KServe's bodies against tritonclient's own writer and reader."""

import contextlib
import gzip
import json
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput
from tritonclient.utils import np_to_triton_dtype

from llmserve.api.body import inflate
from llmserve.api.kserve.messages import JSON_LENGTH, read
from llmserve.protocol.errors import BodyTooLarge, InvalidRequest
from llmserve.triton.base import Result
from llmserve.triton.tensors import Tensor

SHAPES = arrays.array_shapes(max_dims=3, max_side=3)
NUMBERS = st.sampled_from(
    ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f4", "f8"]
).flatmap(
    lambda dtype: arrays.arrays(
        dtype, SHAPES, elements={"allow_nan": False, "allow_infinity": False}
    )
)
TEXTS = arrays.arrays(object, SHAPES, elements=st.text().map(str.encode))


def read_request(binary=b"", request=None, **fields):
    tensor = {"name": "x", "datatype": "FP32", "shape": [2]} | fields
    head = json.dumps({"inputs": [tensor]} | (request or {})).encode()
    return read(head + binary, str(len(head)).encode(), ignore_unknown=False)


@given(NUMBERS | TEXTS, st.booleans(), st.booleans())
def test_any_tensor_survives_a_round_trip(array, binary_in, binary_out):
    tensor = InferInput("x", array.shape, np_to_triton_dtype(array.dtype))
    body, length = InferenceServerClient.generate_request_body(
        [tensor.set_data_from_numpy(array, binary_in)], [InferRequestedOutput("x", binary_out)]
    )
    request = read(body, str(length or "").encode(), ignore_unknown=False)
    assert request.call.inputs["x"].array().tolist() == array.tolist()

    reply = request.reply("m", 1, Result(dict(request.call.inputs), {}))
    assert (JSON_LENGTH in reply.headers) == binary_out
    parsed = InferenceServerClient.parse_response_body(
        reply.body, header_length=reply.headers.get(JSON_LENGTH)
    )
    back = [v.encode() if isinstance(v, str) else v for v in parsed.as_numpy("x").ravel().tolist()]
    assert back == array.ravel().tolist()


@given(
    st.sampled_from(["BOOL", "INT8", "UINT64", "FP16", "BF16", "BYTES", "nonsense"]),
    st.lists(st.integers(-1, 3) | st.just(2**31 - 1), max_size=3),
    st.binary(max_size=12)
    | st.lists(
        st.recursive(
            st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2),
            lambda items: st.lists(items, max_size=3),
        ),
        max_size=3,
    ),
)
def test_anything_is_refused_or_has_as_many_values_as_its_shape(datatype, shape, data):
    size = {"parameters": {"binary_data_size": len(data)}}
    content = {"binary": data, **size} if isinstance(data, bytes) else {"data": data}
    with contextlib.suppress(InvalidRequest):
        tensor = read_request(datatype=datatype, shape=shape, **content).call.inputs["x"]
        count = len(tensor.content) / 2 if datatype == "BF16" else len(tensor.values())
        assert count == np.prod(shape)


def test_data_may_be_nested_as_its_shape_is():
    tensor = read_request(shape=[2, 1], datatype="FP16", data=[[1], [2.5]]).call.inputs["x"]
    assert tensor.array().tolist() == [[1], [2.5]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"data": [1, 2, 3]}, "has the shape [2], but its data has the shape [3]"),
        ({"shape": [2, 3], "data": [[1, 2]] * 3}, "but its data has the shape [3, 2]"),
        ({"data": [1, [2]]}, "not FP32"),
        ({"data": [1, None]}, "not FP32"),
        ({"data": [1, "2"]}, "not FP32"),
        ({"data": [1, True]}, "not FP32"),
        ({"data": [1, 1e39]}, "not FP32"),
        ({"datatype": "INT32", "data": [1, 2.5]}, "not INT32"),
        ({"datatype": "UINT8", "data": [1, 256]}, "not UINT8"),
        ({"datatype": "UINT8", "data": [1, -1]}, "not UINT8"),
        ({"datatype": "BYTES", "data": ["a", 1]}, "not BYTES"),
        ({"datatype": "FLOAT", "data": [1, 2]}, "unknown type 'FLOAT'"),
        ({"shape": [-1], "data": [1]}, "negative"),
        ({}, "needs either"),
        ({"parameters": {"binary_data_size": 7}, "binary": bytes(7)}, "7 bytes"),
        ({"parameters": {"binary_data_size": 8}, "binary": bytes(7)}, "ends before"),
        (
            {"datatype": "BYTES", "parameters": {"binary_data_size": 8}, "binary": b"\xff" * 8},
            "8 bytes",
        ),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(fields, message):
    with pytest.raises(InvalidRequest, match="input 'x'") as caught:
        read_request(**fields)
    assert message in caught.value.message


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"parameters": {"shared_memory_region": "r"}}, "shared_memory_region"),
        (
            {"request": {"outputs": [{"name": "y", "parameters": {"shared_memory_region": "r"}}]}},
            "shared_memory_region",
        ),
        (
            {"request": {"parameters": {"triton_enable_empty_final_response": True}}},
            "triton_enable",
        ),
        ({"request": {"parameters": {"priority": -1}}}, "priority"),
        ({"request": {"parameters": {"sequence_start": "yes"}}}, "sequence_start"),
        ({"request": {"parameters": {"mine": 2**63}}}, "mine"),
        ({"binary": b"more"}, "4 bytes after"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, message):
    with pytest.raises(InvalidRequest, match=message):
        read_request(data=[1, 2], **fields)


@pytest.mark.parametrize("length", [b"0", b"-1", b"x", b"99", b"9" * 5000])
def test_the_header_must_say_where_the_json_ends(length):
    with pytest.raises(InvalidRequest, match=JSON_LENGTH):
        read(b'{"inputs": []}', length, ignore_unknown=False)


def test_json_loses_no_output():
    request = read_request(data=[1, 2])
    odd = Tensor.of([np.nan, -np.inf], "FP32", 1)
    assert b'"data":[NaN,-Infinity]' in request.reply("m", 1, Result({"y": odd}, {})).body
    for tensor in (Tensor("BYTES", (1,), b"\1\0\0\0\xff"), Tensor("BF16", (1,), b"\0\0")):
        with pytest.raises(InvalidRequest, match=r"output 'y'.*binary_data"):
            request.reply("m", 1, Result({"y": tensor}, {}))


def test_a_compressed_body_is_whole_and_within_the_limit():
    body = bytes(1000)
    assert inflate(gzip.compress(body), b"gzip", 1000) == body
    assert inflate(zlib.compress(body), b"deflate", 1000) == body
    with pytest.raises(BodyTooLarge):
        inflate(gzip.compress(body), b"gzip", 999)
    for broken in (gzip.compress(body)[:-4], gzip.compress(body) * 2, b"plain"):
        with pytest.raises(InvalidRequest, match="compressed"):
            inflate(broken, b"gzip", 5000)
    with pytest.raises(InvalidRequest, match="content-encoding"):
        inflate(body, b"br", 1000)

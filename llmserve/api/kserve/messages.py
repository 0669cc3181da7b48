"""Reads inference requests and writes responses. Each is JSON, followed by binary tensors."""

from typing import Annotated, Any, ClassVar, NamedTuple

import msgspec
from pydantic import Field
from starlette.responses import Response

from llmserve.api.kserve.contents import from_binary, from_json, to_json
from llmserve.api.parsing import RequestObject, parse
from llmserve.protocol.errors import InvalidRequest, Unsupported
from llmserve.routing.tensor_model import DATATYPES, Result, Tensor, TensorRequest

JSON_LENGTH = "inference-header-content-length"

_Name = Annotated[str, Field(max_length=256)]
_Text = Annotated[str, Field(max_length=2**20)]
_Size = Annotated[int, Field(ge=0, lt=2**31)]
_MAX_SEQUENCE_ID_BYTES = 128
_PARAMETER_TYPES: dict[str, tuple[type, ...]] = {
    "sequence_id": (int, str),
    "sequence_start": (bool,),
    "sequence_end": (bool,),
    "priority": (int,),
    "timeout": (int,),
    "binary_data_output": (bool,),
}


class InputParameters(RequestObject):
    binary_data_size: _Size | None = None


class Input(RequestObject):
    name: _Name
    shape: Annotated[list[int], Field(max_length=32)]
    datatype: _Name
    data: list[Any] | None = None
    parameters: InputParameters = InputParameters()

    def tensor(self, binary: bytes) -> Tensor:
        name, shape = self.name, tuple(self.shape)
        if self.datatype not in DATATYPES:
            raise InvalidRequest(f"The input {name!r} has the unknown type {self.datatype!r}.")
        if not all(0 <= size < 2**31 for size in shape):
            raise InvalidRequest(f"The input {name!r} has a size that is negative or too large.")
        if (self.data is None) == (self.parameters.binary_data_size is None):
            raise InvalidRequest(f"The input {name!r} needs either 'data' or 'binary_data_size'.")
        if self.data is None:
            return from_binary(name, self.datatype, shape, binary)
        return from_json(name, self.datatype, shape, self.data)


class OutputParameters(RequestObject):
    binary_data: bool | None = None
    classification: _Size = 0


class Output(RequestObject):
    name: _Name
    parameters: OutputParameters = OutputParameters()


class InferBody(RequestObject):
    ignored_fields: ClassVar = frozenset({"model_name"})

    id: _Name = ""
    inputs: Annotated[list[Input], Field(max_length=4096)]
    outputs: list[Output] = Field([], max_length=4096)
    parameters: dict[_Name, bool | int | float | _Text] = Field({}, max_length=256)


class InferRequest(NamedTuple):
    call: TensorRequest
    binary: dict[str, bool]
    """Holds `binary_data` for each output that sets it."""
    is_binary_by_default: bool

    def reply(self, name: str, version: int, result: Result) -> Response:
        outputs: list[dict[str, Any]] = []
        contents = []
        for key, tensor in result.outputs.items():
            output = {"name": key, "datatype": tensor.datatype, "shape": tensor.shape}
            if self.binary.get(key, self.is_binary_by_default):
                contents.append(tensor.content)
                outputs.append(output | {"parameters": {"binary_data_size": len(tensor.content)}})
            else:
                outputs.append(output | {"data": to_json(key, tensor)})
        body: dict[str, Any] = {"model_name": name, "model_version": str(version)}
        extras = {"id": self.call.request_id, "parameters": result.parameters}
        body |= {key: value for key, value in extras.items() if value} | {"outputs": outputs}
        head = msgspec.json.encode(body)
        if not contents:
            return Response(head, media_type="application/json")
        headers = {JSON_LENGTH: str(len(head)), "content-type": "application/octet-stream"}
        return Response(b"".join([head, *contents]), headers=headers)


def read(raw: bytes, json_length: bytes, *, ignore_unknown: bool) -> InferRequest:
    if json_length == b"0":
        raise Unsupported(JSON_LENGTH, "a request must start with its JSON object")
    is_number = json_length.isdigit() and len(json_length) < 20
    start = int(json_length) if is_number else len(raw)
    if (json_length and not is_number) or start > len(raw):
        raise InvalidRequest(f"The header '{JSON_LENGTH}' must be a length within the body.")
    body, inputs = parse(raw[:start], InferBody, ignore_unknown=ignore_unknown), {}
    for given in body.inputs:
        if given.name in inputs:
            raise InvalidRequest(f"The input {given.name!r} is given twice.")
        end = start + (given.parameters.binary_data_size or 0)
        if end > len(raw):
            raise InvalidRequest(f"The body ends before the input {given.name!r} does.")
        inputs[given.name], start = given.tensor(raw[start:end]), end
    if start < len(raw):
        raise InvalidRequest(f"The body has {len(raw) - start} bytes after its last input.")

    for key, value in body.parameters.items():
        _check_parameter(key, value)
    parameters = dict(body.parameters)
    is_binary = bool(parameters.pop("binary_data_output", False))
    outputs = {output.name: output.parameters for output in body.outputs}
    call = TensorRequest(
        inputs, {n: p.classification for n, p in outputs.items()}, parameters, body.id
    )
    binary = {n: p.binary_data for n, p in outputs.items() if p.binary_data is not None}
    return InferRequest(call, binary, is_binary)


def _check_parameter(key: str, value: object) -> None:
    if key == "headers" or key.startswith("triton_"):
        raise Unsupported(f"parameters.{key}", "Triton reserves that name")
    minimum = 0 if key in _PARAMETER_TYPES else -(2**63)
    is_in_range = not isinstance(value, int) or minimum <= value < 2**63
    if key == "sequence_id" and len(str(value).encode()) > _MAX_SEQUENCE_ID_BYTES:
        is_in_range = False
    if not is_in_range or type(value) not in _PARAMETER_TYPES.get(key, [type(value)]):
        raise InvalidRequest(f"Invalid 'parameters.{key}': it has the wrong type or range.")

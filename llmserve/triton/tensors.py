"""Encodes tensors as Triton carries them, in the types that a model's config declares."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from google.protobuf import json_format
from google.protobuf.message import Message
from numpy.typing import NDArray
from tritonclient.grpc.model_config_pb2 import ModelConfig
from tritonclient.utils import deserialize_bytes_tensor, triton_to_np_dtype

from llmserve.triton.declared import datatype_of

_LENGTH = struct.Struct("<I")


class Tensor(NamedTuple):
    datatype: str
    shape: tuple[int, ...]
    content: bytes

    @classmethod
    def of(cls, value: Any, datatype: str, rank: int) -> Self:
        if datatype == "BF16":
            bits = _bfloat16_bits(np.array(value, np.float32, ndmin=rank))
            return cls(datatype, bits.shape, bits.tobytes())
        array = np.array(value, triton_to_np_dtype(datatype), ndmin=rank)
        if datatype != "BYTES":
            return cls(datatype, array.shape, array.tobytes())
        encoded = (text.encode() for text in array.flat)
        return cls(datatype, array.shape, b"".join(_LENGTH.pack(len(e)) + e for e in encoded))

    def values(self) -> list[Any]:
        """Returns a flat list, because backends disagree with their own configs about ranks."""
        return list(self._flat().tolist())

    def array(self) -> NDArray[Any]:
        return self._flat().reshape(self.shape)

    def _flat(self) -> NDArray[Any]:
        if self.datatype == "BYTES":
            return np.asarray(deserialize_bytes_tensor(self.content))
        return np.frombuffer(self.content, triton_to_np_dtype(self.datatype))


Tensors = Mapping[str, Tensor]


def _bfloat16_bits(floats: NDArray[np.float32]) -> NDArray[np.uint16]:
    """Rounds to the nearest, with ties to even. Only newer Triton clients have a type for this."""
    bits = floats.view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)


class Signature:
    """Lists a model's tensors. Their names vary by release, and Triton refuses unknown ones."""

    def __init__(self, config: ModelConfig) -> None:
        self.inputs = {declared.name: declared for declared in config.input}
        self.required = {declared.name for declared in config.input if not declared.optional}
        self.outputs = {declared.name for declared in config.output}
        self.decoupled: bool = config.model_transaction_policy.decoupled
        self.is_ensemble: bool = config.HasField("ensemble_scheduling")
        self.parameters = parameters_of(config)
        self._batch_rank = int(config.max_batch_size > 0)

    def takes(self, *names: str) -> bool:
        return all(name in self.inputs for name in names)

    def tensors(self, values: Mapping[str, Any]) -> dict[str, Tensor]:
        """Encodes the `values` that are set and declared, in the declared types and ranks.

        A `Tensor` is taken to be encoded already.
        """
        tensors = {}
        for name, value in values.items():
            if isinstance(value, Tensor):
                tensors[name] = value
            elif value is not None and (declared := self.inputs.get(name)):
                rank = self._batch_rank + len(declared.dims)
                tensors[name] = Tensor.of(value, datatype_of(declared), rank)
        return tensors


def parameters_of(config: ModelConfig) -> dict[str, str]:
    """Returns the parameters, but for empty ones and `${placeholders}`, as TensorRT-LLM does."""
    values = {name: parameter.string_value for name, parameter in config.parameters.items()}
    return {name: value for name, value in values.items() if value and not value.startswith("${")}


def as_json(config: ModelConfig) -> str:
    return str(json_format.MessageToJson(config, preserving_proto_field_name=True))


def as_plain(message: Message) -> dict[str, Any]:
    """Converts a message as Triton's HTTP API does. protobuf would quote 64-bit numbers."""

    def plain(field: Any, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {k: plain(field.message_type.fields_by_name["value"], value[k]) for k in value}
        if isinstance(value, Sequence) and not isinstance(value, str):
            return [plain(field, item) for item in value]
        if field.enum_type:
            return field.enum_type.values_by_number[value].name
        return as_plain(value) if field.message_type else value

    return {
        field.name: plain(field, getattr(message, field.name))
        for field in message.DESCRIPTOR.fields
        if not field.has_presence or message.HasField(field.name)
    }

"""Describes a model's inputs and outputs as clients see them, with the batch dimension."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tritonclient.grpc.model_config_pb2 import DataType, ModelConfig

ANY = -1
DATATYPES = (
    *("BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64"),
    *("FP16", "FP32", "FP64", "BF16", "BYTES"),
)


class TensorSpec(NamedTuple):
    name: str
    datatype: str
    shape: tuple[int, ...]
    is_optional: bool = False

    def fits(self, datatype: str, shape: Sequence[int]) -> bool:
        if datatype != self.datatype or len(shape) != len(self.shape):
            return False
        return all(a == b or ANY in (a, b) for a, b in zip(shape, self.shape, strict=True))

    def narrowed(self, other: "TensorSpec") -> "TensorSpec":
        """Returns this tensor with the shape that both allow. The two must fit."""
        return self._replace(shape=tuple(map(max, self.shape, other.shape)))

    @property
    def form(self) -> str:
        return f"{self.datatype} {list(self.shape)}"


def inputs_of(config: ModelConfig) -> dict[str, TensorSpec]:
    return {tensor.name: _declared(tensor, config, tensor.optional) for tensor in config.input}


def outputs_of(config: ModelConfig) -> dict[str, TensorSpec]:
    return {tensor.name: _declared(tensor, config, is_optional=False) for tensor in config.output}


def datatype_of(tensor: Any) -> str:
    return wire_type(DataType.Name(tensor.data_type))


def wire_type(name: str) -> str:
    return name.removeprefix("TYPE_").replace("STRING", "BYTES")


def config_type(datatype: str) -> str:
    return f"TYPE_{datatype.replace('BYTES', 'STRING')}"


def _declared(tensor: Any, config: ModelConfig, is_optional: bool) -> TensorSpec:
    batch = [ANY] if config.max_batch_size and not tensor.is_shape_tensor else []
    return TensorSpec(tensor.name, datatype_of(tensor), (*batch, *tensor.dims), is_optional)

"""Builds a tensor model's config.pbtxt from its tensors and the flags. It does no I/O."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tritonclient.grpc.model_config_pb2 import ModelConfig

from llmserve.errors import RepositoryError
from llmserve.packaging.options import PackageOptions
from llmserve.packaging.writer import set_parameters
from llmserve.triton.declared import ANY, DATATYPES, TensorSpec, config_type, wire_type

_SIZE = r"(?:-1|[1-9][0-9]{0,8})"
_FLAG = re.compile(rf"(.+):(\w+):\[?({_SIZE}(?:, ?{_SIZE})*)\]?")


class Interface(NamedTuple):
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]


class Unusable(NamedTuple):
    """Stands for a tensor of a model's file that a flag must either describe or leave out."""

    reason: str


FileTensors = Mapping[str, TensorSpec | Unusable]


def from_flags(options: PackageOptions) -> Interface:
    if not (options.input and options.output):
        raise RepositoryError("this file does not describe its tensors: give --input and --output")
    return Interface(_parse(options.input, "input"), _parse(options.output, "output"))


def from_file(inputs: FileTensors, outputs: FileTensors, options: PackageOptions) -> Interface:
    """Returns the file's tensors. The flags can narrow a shape, and choose among the outputs."""
    inputs = {**inputs, **_matched(inputs, options.input, "input")}
    outputs = _matched(outputs, options.output, "output") or outputs
    return Interface(_usable(inputs, "input"), _usable(outputs, "output"))


def config_for(options: PackageOptions, interface: Interface, **fields: Any) -> ModelConfig:
    config = declare(interface, options.max_batch_size or 0, **fields)
    _batch_dynamically(config, options)
    if options.instance_kind not in (None, "auto", "cpu", "gpu", "model"):
        raise RepositoryError("--instance-kind must be auto, cpu, gpu or model")
    if options.instances or options.instance_kind:
        kind = f"KIND_{(options.instance_kind or 'auto').upper()}"
        config.instance_group.add(count=options.instances or 1, kind=kind)
    set_parameters(config, options.engine_arg)
    return config


def declare(interface: Interface, max_batch_size: int, **fields: Any) -> ModelConfig:
    config = ModelConfig(max_batch_size=max_batch_size, **fields)
    for tensor in interface.inputs:
        config.input.add(**_entry(tensor, config), optional=tensor.is_optional)
    for tensor in interface.outputs:
        config.output.add(**_entry(tensor, config))
    return config


def _entry(tensor: TensorSpec, config: ModelConfig) -> dict[str, Any]:
    entry, dims = {"name": tensor.name, "data_type": config_type(tensor.datatype)}, tensor.shape
    if not config.max_batch_size:
        return entry | {"dims": dims}
    if dims[0] != ANY:
        raise RepositoryError(
            f"'{tensor.name}' is {tensor.form}, so it cannot be batched: its first size must be -1."
            " Leave out --max-batch-size, or export it with a dynamic batch dimension"
        )
    # Triton has no scalars. Clients send rows of one value, which are reshaped for the model.
    return entry | ({"dims": dims[1:]} if dims[1:] else {"dims": [1], "reshape": {}})


def _batch_dynamically(config: ModelConfig, options: PackageOptions) -> None:
    if options.no_dynamic_batching or not config.max_batch_size:
        if options.preferred_batch_size or options.max_queue_delay_ms or options.preserve_ordering:
            need = "--max-batch-size, and no --no-dynamic-batching"
            raise RepositoryError(f"the flags for dynamic batching need {need}")
        return
    if max(options.preferred_batch_size, default=0) > config.max_batch_size:
        raise RepositoryError("--preferred-batch-size is above --max-batch-size")
    if not 0 <= (delay := options.max_queue_delay_ms or 0) <= 3_600_000:
        raise RepositoryError("--max-queue-delay-ms must be from 0 to an hour")
    batching = config.dynamic_batching
    batching.SetInParent()
    batching.preferred_batch_size[:] = sorted(set(options.preferred_batch_size))
    batching.max_queue_delay_microseconds = round(delay * 1000)
    batching.preserve_ordering = options.preserve_ordering


def _parse(flags: Sequence[str], kind: str) -> list[TensorSpec]:
    tensors: dict[str, TensorSpec] = {}
    for flag in flags:
        if not (parts := _FLAG.fullmatch(flag)):
            raise RepositoryError(f"--{kind} {flag!r} must be NAME:TYPE:SHAPE, as in x:FP32:-1,3")
        name, datatype = parts[1], wire_type(parts[2].upper())
        if datatype not in DATATYPES:
            raise RepositoryError(f"--{kind} {flag!r}: the types are {', '.join(DATATYPES)}")
        if name in tensors:
            raise RepositoryError(f"--{kind} gives '{name}' twice")
        tensors[name] = TensorSpec(name, datatype, tuple(map(int, parts[3].split(","))))
    return list(tensors.values())


def _matched(found: FileTensors, flags: Sequence[str], kind: str) -> FileTensors:
    """Returns the tensors that the flags name, after checking them against the file's."""
    matched = {}
    for given in _parse(flags, kind):
        if not (known := found.get(given.name)):
            raise RepositoryError(f"SOURCE has no {kind} '{given.name}', only: {', '.join(found)}")
        if isinstance(known, TensorSpec) and not known.fits(given.datatype, given.shape):
            raise RepositoryError(f"the {kind} '{given.name}' is {known.form}, not {given.form}")
        matched[given.name] = given.narrowed(known) if isinstance(known, TensorSpec) else given
    return matched


def _usable(found: FileTensors, kind: str) -> list[TensorSpec]:
    for name, tensor in found.items():
        if isinstance(tensor, Unusable):
            raise RepositoryError(f"the {kind} '{name}' {tensor.reason}")
    if not found:
        raise RepositoryError(f"SOURCE has no {kind}")
    return [tensor for tensor in found.values() if isinstance(tensor, TensorSpec)]


def file_tensor(
    name: str, datatype: str | None, shape: Sequence[int] | None
) -> TensorSpec | Unusable:
    if datatype is None:
        return Unusable("has a type that Triton cannot carry: export the model without it")
    if shape is None:
        return Unusable("has no shape in the file: give it with --input or --output")
    return TensorSpec(name, datatype, tuple(size if size > 0 else ANY for size in shape) or (1,))

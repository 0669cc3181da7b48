"""Joins models into an ensemble's config, and checks that their tensors match. It does no I/O."""

from collections.abc import Collection, Sequence
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, Field
from tritonclient.grpc.model_config_pb2 import ModelConfig

from llmserve.errors import RepositoryError
from llmserve.packaging.tensor_models.config import Interface, declare
from llmserve.triton.declared import TensorSpec, inputs_of, outputs_of

_Name = Annotated[str, Field(min_length=1)]
_NEWEST = -1


class Step(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: _Name
    version: Annotated[int, Field(ge=0)] | None = None
    inputs: dict[_Name, _Name] = {}
    """This maps the model's name for a tensor to the pipeline's, where they differ."""
    outputs: dict[_Name, _Name] = {}


class Pipeline(BaseModel):
    model_config = ConfigDict(extra="forbid")

    inputs: Annotated[list[_Name], Field(min_length=1)]
    steps: Annotated[list[Step], Field(min_length=1)]
    outputs: Annotated[list[_Name], Field(min_length=1)]


class _Tensor(NamedTuple):
    tensor: TensorSpec
    origin: str


def join(
    pipeline: Pipeline, models: Sequence[ModelConfig], max_batch_size: int | None
) -> ModelConfig:
    """Returns the ensemble's config. `models` has each step's config, with its name filled in."""
    wiring = _Wiring(pipeline.inputs)
    steps = list(zip(pipeline.steps, models, strict=True))
    maps = [wiring.add(number, step, model) for number, (step, model) in enumerate(steps, 1)]
    interface = wiring.close(pipeline.outputs)

    largest = min(model.max_batch_size for model in models)
    if (max_batch_size or 0) > largest:
        limit = f"batches of up to {largest}" if largest else "no batches"
        raise RepositoryError(f"--max-batch-size is too large: one of the steps takes {limit}")
    config = declare(interface, max_batch_size or largest, platform="ensemble")
    for (step, model), (inputs, outputs) in zip(steps, maps, strict=True):
        if not (used := {own: name for own, name in outputs.items() if name in wiring.used}):
            raise RepositoryError(f"nothing uses any output of '{step.model}'")
        version = _NEWEST if step.version is None else step.version
        config.ensemble_scheduling.step.add(
            model_name=model.name, model_version=version, input_map=inputs, output_map=used
        )
    return config


class _Wiring:
    """Tracks the tensors that exist in the pipeline as its steps are added in order."""

    def __init__(self, inputs: Sequence[str]) -> None:
        self.used: set[str] = set()
        self._inputs = list(dict.fromkeys(inputs))
        self._known: dict[str, _Tensor] = {}

    def add(self, number: int, step: Step, model: ModelConfig) -> tuple[dict[str, str], ...]:
        """Returns the step's inputs and outputs, each with its name in the pipeline."""
        label = f"step {number} ({step.model})"
        takes, gives = inputs_of(model), outputs_of(model)
        _require(step.inputs, takes, f"{label} has no input")
        _require(step.outputs, gives, f"{label} has no output")
        inputs = {}
        for own, tensor in takes.items():
            name = step.inputs.get(own, own)
            if name in self._names:
                self._connect(label, tensor, name)
                inputs[own] = name
            elif own in step.inputs or not tensor.is_optional:
                raise RepositoryError(
                    f"{label} needs '{name}', but before it there is only: {', '.join(self._names)}"
                )
        outputs = {own: step.outputs.get(own, own) for own in gives}
        for own, name in outputs.items():
            if name in self._names:
                raise RepositoryError(f"{label} gives a second '{name}': rename it under outputs")
            self._known[name] = _Tensor(gives[own]._replace(name=name), f"{label} gives")
        return inputs, outputs

    def close(self, outputs: Sequence[str]) -> Interface:
        if unused := set(self._inputs) - self.used:
            raise RepositoryError(f"no step takes the input '{min(unused)}'")
        made = [name for name in self._known if name not in self._inputs]
        _require(outputs, made, "no step gives the output")
        self.used.update(outputs)
        both = self._inputs, dict.fromkeys(outputs)
        return Interface(*([self._known[name].tensor for name in names] for names in both))

    @property
    def _names(self) -> list[str]:
        return list(dict.fromkeys([*self._inputs, *self._known]))

    def _connect(self, label: str, expected: TensorSpec, name: str) -> None:
        first = _Tensor(expected._replace(name=name), f"{label} takes")
        tensor, origin = self._known.get(name, first)
        if not expected.fits(tensor.datatype, tensor.shape):
            raise RepositoryError(
                f"{label} takes '{expected.name}' as {expected.form},"
                f" but {origin} '{name}' as {tensor.form}"
            )
        is_optional = tensor.is_optional and expected.is_optional
        narrowed = tensor.narrowed(expected)._replace(is_optional=is_optional)
        origin = origin if narrowed.shape == tensor.shape else first.origin
        self._known[name] = _Tensor(narrowed, origin)
        self.used.add(name)


def _require(names: Collection[str], available: Collection[str], complaint: str) -> None:
    if unknown := set(names).difference(available):
        raise RepositoryError(f"{complaint} '{min(unknown)}', only: {', '.join(available)}")

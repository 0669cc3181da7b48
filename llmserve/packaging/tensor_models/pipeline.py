"""Joining models into an ensemble, and checking each joint. No I/O."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, Field
from tritonclient.grpc.model_config_pb2 import ModelConfig

from llmserve.packaging.tensor_models.config import Interface, declare
from llmserve.repository.errors import RepositoryError
from llmserve.triton.declared import Declared, inputs_of, outputs_of

_Name = Annotated[str, Field(min_length=1)]
_NEWEST = -1


class Step(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: _Name
    version: Annotated[int, Field(ge=0)] | None = None
    inputs: dict[_Name, _Name] = {}
    """From the model's name for a tensor to the pipeline's, where they differ."""
    outputs: dict[_Name, _Name] = {}


class Pipeline(BaseModel):
    model_config = ConfigDict(extra="forbid")

    inputs: Annotated[list[_Name], Field(min_length=1)]
    steps: Annotated[list[Step], Field(min_length=1)]
    outputs: Annotated[list[_Name], Field(min_length=1)]


class _Known(NamedTuple):
    tensor: Declared
    origin: str


def join(
    pipeline: Pipeline, models: Sequence[ModelConfig], max_batch_size: int | None
) -> ModelConfig:
    """`models` are those of its steps, each with its name filled in."""
    wiring = _Wiring(pipeline.inputs)
    steps = list(zip(pipeline.steps, models, strict=True))
    maps = [
        wiring.add(f"step {n} ({step.model})", step, model)
        for n, (step, model) in enumerate(steps, 1)
    ]
    interface = wiring.close(pipeline.outputs)

    most = min(model.max_batch_size for model in models)
    if (max_batch_size or 0) > most:
        limit = f"batches of up to {most}" if most else "no batches"
        raise RepositoryError(f"--max-batch-size is too large: one of the steps takes {limit}")
    config = declare(interface, max_batch_size or most, platform="ensemble")
    for (step, model), (inputs, outputs) in zip(steps, maps, strict=True):
        if not (used := {own: name for own, name in outputs.items() if name in wiring.used}):
            raise RepositoryError(f"nothing uses any output of '{step.model}'")
        version = _NEWEST if step.version is None else step.version
        config.ensemble_scheduling.step.add(
            model_name=model.name, model_version=version, input_map=inputs, output_map=used
        )
    return config


class _Wiring:
    def __init__(self, inputs: Sequence[str]) -> None:
        self.used: set[str] = set()
        self._inputs = list(dict.fromkeys(inputs))
        self._known: dict[str, _Known] = {}

    def add(
        self, label: str, step: Step, model: ModelConfig
    ) -> tuple[dict[str, str], dict[str, str]]:
        """Returns the step's inputs and outputs, each with its name in the pipeline."""
        takes, gives = inputs_of(model), outputs_of(model)
        for kind, named, declared in (
            ("input", step.inputs, takes),
            ("output", step.outputs, gives),
        ):
            for name in sorted(named.keys() - declared.keys()):
                raise RepositoryError(
                    f"{label} has no {kind} '{name}', only: {', '.join(declared)}"
                )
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
            self._known[name] = _Known(gives[own]._replace(name=name), f"{label} gives")
        return inputs, outputs

    def close(self, outputs: Sequence[str]) -> Interface:
        for name in sorted(set(self._inputs) - self.used):
            raise RepositoryError(f"no step takes the input '{name}'")
        made = [name for name in self._known if name not in self._inputs]
        for name in sorted(set(outputs).difference(made)):
            raise RepositoryError(f"no step gives the output '{name}', only: {', '.join(made)}")
        self.used.update(outputs)
        both = self._inputs, dict.fromkeys(outputs)
        return Interface(*([self._known[name].tensor for name in names] for names in both))

    @property
    def _names(self) -> list[str]:
        return list(dict.fromkeys([*self._inputs, *self._known]))

    def _connect(self, label: str, wanted: Declared, name: str) -> None:
        first = _Known(wanted._replace(name=name), f"{label} takes")
        tensor, origin = self._known.get(name, first)
        if not wanted.fits(tensor.datatype, tensor.shape):
            raise RepositoryError(
                f"{label} takes '{wanted.name}' as {wanted.form},"
                f" but {origin} '{name}' as {tensor.form}"
            )
        is_optional = tensor.is_optional and wanted.is_optional
        narrowed = tensor.narrowed(wanted)._replace(is_optional=is_optional)
        self._known[name] = _Known(
            narrowed, origin if narrowed.shape == tensor.shape else first.origin
        )
        self.used.add(name)

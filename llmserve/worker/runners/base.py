"""Batches as a native backend does: joins the requests, runs the model once, and splits."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]


class InvalidInput(Exception):
    """The request is wrong, and not the model."""


class Runner:
    def load(self, folder: Path, config: dict[str, Any]) -> None:
        raise NotImplementedError

    def run(self, inputs: Arrays) -> Arrays:
        raise NotImplementedError

    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        self._is_batched = config["max_batch_size"] > 0
        try:
            if not (config["input"] and config["output"]):
                raise ValueError("its config.pbtxt declares no tensors: use `llmserve package`")
            self.load(Path(arguments["model_repository"], arguments["model_version"]), config)
        except Exception as error:
            raise triton.TritonModelException(str(error)) from None

    def execute(self, requests: list[Any]) -> list[Any]:
        batch = [{tensor.name(): tensor.as_numpy() for tensor in r.inputs()} for r in requests]
        if self._is_batched and len(batch) > 1:
            try:
                return list(map(_response, self._run_batch(batch)))
            except Exception:  # They run one by one below, so only a bad request fails.
                pass
        return list(map(self._run_one, batch))

    def _run_batch(self, batch: list[Arrays]) -> list[Arrays]:
        outputs = self._checked({n: np.concatenate([item[n] for item in batch]) for n in batch[0]})
        ends = np.cumsum([_rows(item) for item in batch])
        parts = (np.split(array, ends[:-1]) for array in outputs.values())
        return [dict(zip(outputs, arrays, strict=True)) for arrays in zip(*parts, strict=True)]

    def _run_one(self, inputs: Arrays) -> Any:
        try:
            return _response(self._checked(inputs))
        except Exception as error:
            codes = triton.TritonError
            code = codes.INVALID_ARG if isinstance(error, InvalidInput) else codes.INTERNAL
            return triton.InferenceResponse(error=triton.TritonError(str(error), code))

    def _checked(self, inputs: Arrays) -> Arrays:
        outputs = self.run(inputs)
        for name, array in outputs.items():
            if self._is_batched and len(array) != _rows(inputs):
                raise ValueError(f"the output '{name}' has no row for each row of the batch")
        return outputs


def _rows(inputs: Arrays) -> int:
    return len(next(iter(inputs.values())))


def _response(outputs: Arrays) -> Any:
    tensors = [triton.Tensor(name, np.ascontiguousarray(a)) for name, a in outputs.items()]
    return triton.InferenceResponse(tensors)

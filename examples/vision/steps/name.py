"""This is the last step of pipeline.yaml. Package it beside the `vision` model's modules."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton
from interpretation import classify
from tasks import labels_of, read_tasks


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self._task = read_tasks()["classify"]
        self._network = Path(arguments["model_repository"]).with_name(self._task.network)

    def execute(self, requests: list[Any]) -> list[Any]:
        return list(map(self._respond, requests))

    def _respond(self, request: Any) -> Any:
        classes = classify(request.inputs()[0].as_numpy()[0], self._task, labels_of(self._network))
        result = np.array([json.dumps({"classes": classes})], object)
        return triton.InferenceResponse([triton.Tensor("result", result)])

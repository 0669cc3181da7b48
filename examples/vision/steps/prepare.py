"""This is the first step of pipeline.yaml. Package it beside the `vision` model's modules."""

from typing import Any

import triton_python_backend_utils as triton
from preparation import BadRequest, decode, prepare
from tasks import read_tasks


class TritonPythonModel:
    def initialize(self, _: dict[str, str]) -> None:
        self._task = read_tasks()["classify"]

    def execute(self, requests: list[Any]) -> list[Any]:
        return list(map(self._respond, requests))

    def _respond(self, request: Any) -> Any:
        try:
            pixels, _ = prepare(decode(request.inputs()[0].as_numpy().item()), self._task)
        except BadRequest as error:
            refusal = triton.TritonError(str(error), triton.TritonError.INVALID_ARG)
            return triton.InferenceResponse(error=refusal)
        return triton.InferenceResponse([triton.Tensor("pixels", pixels)])

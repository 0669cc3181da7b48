"""Takes an image and returns JSON. It calls the network, another Triton model, through BLS."""

import itertools
import json
import os
import time
from pathlib import Path
from typing import Any

# A few kilobytes can claim to be a gigapixel. OpenCV reads this when it is imported.
os.environ.setdefault("OPENCV_IO_MAX_IMAGE_PIXELS", str(64 * 10**6))

import numpy as np
import triton_python_backend_utils as triton
from interpretation import interpret
from preparation import Array, BadRequest, decode, prepare
from tasks import Task, labels_of, read_tasks

_STAGES = ("decode_ms", "prepare_ms", "network_ms", "interpret_ms")


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self._repository = Path(arguments["model_repository"]).parent
        self._tasks = read_tasks()

    def execute(self, requests: list[Any]) -> list[Any]:
        return list(map(self._respond, requests))

    def _respond(self, request: Any) -> Any:
        given = {tensor.name(): tensor.as_numpy().item() for tensor in request.inputs()}
        try:
            result = self._analyse(given["image"], self._task(given.get("task")))
        except BadRequest as error:
            refusal = triton.TritonError(str(error), triton.TritonError.INVALID_ARG)
            return triton.InferenceResponse(error=refusal)
        except triton.TritonModelException as error:
            return triton.InferenceResponse(error=triton.TritonError(str(error)))
        return triton.InferenceResponse(
            [triton.Tensor("result", np.array([json.dumps(result)], object))]
        )

    def _task(self, name: bytes | None) -> Task:
        key = next(iter(self._tasks)) if name is None else name.decode(errors="replace")
        if key not in self._tasks:
            raise BadRequest(f"The input 'task' must be one of: {', '.join(self._tasks)}.")
        return self._tasks[key]

    def _analyse(self, encoded: bytes, task: Task) -> dict[str, Any]:
        times = [time.monotonic()]
        image = decode(encoded)
        times.append(time.monotonic())
        pixels, geometry = prepare(image, task)
        times.append(time.monotonic())
        outputs = _run(task, pixels)
        times.append(time.monotonic())
        result = interpret(outputs, geometry, task, labels_of(self._repository / task.network))
        times.append(time.monotonic())
        stages = (round((end - start) * 1000, 2) for start, end in itertools.pairwise(times))
        timings = dict(zip(_STAGES, stages, strict=True))
        return {"width": geometry.width, "height": geometry.height, **result, "timings": timings}


def _run(task: Task, pixels: Array) -> list[Array]:
    response = triton.InferenceRequest(
        model_name=task.network,
        inputs=[triton.Tensor(task.input, pixels)],
        requested_output_names=task.outputs,
        # A network on a GPU would otherwise leave its outputs there.
        preferred_memory=triton.PreferredMemory(triton.TRITONSERVER_MEMORY_CPU, 0),
    ).exec()
    if response.has_error():
        raise triton.TritonModelException(response.error().message())
    tensors = (triton.get_output_tensor_by_name(response, name) for name in task.outputs)
    return [tensor.as_numpy()[0].copy() for tensor in tensors]

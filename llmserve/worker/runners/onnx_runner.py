"""Runs models with `backend: "onnxruntime"` on the CPU."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from llmserve.worker.runners.base import Arrays, InvalidInput, Runner

_THREADS = {
    "intra_op_thread_count": "intra_op_num_threads",
    "inter_op_thread_count": "inter_op_num_threads",
}


class TritonPythonModel(Runner):
    def load(self, folder: Path, config: dict[str, Any]) -> None:
        path = folder / (config.get("default_model_filename") or "model.onnx")
        options = onnxruntime.SessionOptions()
        # Idle threads would spin on the cores that the frontend and the other models need.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        for key, option in _THREADS.items():
            if given := config["parameters"].get(key):
                setattr(options, option, int(given["string_value"]))
        self._session = onnxruntime.InferenceSession(
            path / "model.onnx" if path.is_dir() else path, options, ["CPUExecutionProvider"]
        )
        self._outputs = [tensor["name"] for tensor in config["output"]]
        self._shapes = {tensor.name: tensor.shape for tensor in self._session.get_inputs()}

    def run(self, inputs: Arrays) -> Arrays:
        try:
            feeds = {name: self._feed(name, array) for name, array in inputs.items()}
            results = self._session.run(self._outputs, feeds)
        except InvalidArgument as error:
            raise InvalidInput(str(error)) from error
        except Fail:
            # This is checked only now, since exporters also name sizes that broadcast.
            self._refuse_if_unequal(inputs)
            raise
        return dict(zip(self._outputs, map(np.atleast_1d, results), strict=True))

    def _feed(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        is_scalar = array.shape == (1,) and self._shapes.get(name) == []
        return _with_text(name, array.reshape(()) if is_scalar else array)

    def _refuse_if_unequal(self, inputs: Arrays) -> None:
        seen: dict[str, tuple[str, int]] = {}
        for name, array in inputs.items():
            for label, size in zip(self._shapes.get(name, ()), array.shape, strict=False):
                first, expected = seen.setdefault(label, (name, size))
                if label and size != expected:
                    raise InvalidInput(
                        f"the size '{label}' is {size} in '{name}', but {expected} in '{first}'"
                    )


def _with_text(name: str, array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype != object:
        return array
    try:
        return np.array([item.decode() for item in array.ravel()], object).reshape(array.shape)
    except UnicodeDecodeError as error:
        raise InvalidInput(f"the input '{name}' is not UTF-8 text") from error

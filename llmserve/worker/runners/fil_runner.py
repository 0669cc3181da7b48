"""Runs XGBoost models with `backend: "fil"` on the CPU."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import xgboost

from llmserve.worker.runners.base import Arrays, Runner

_FILES = {"xgboost_json": "xgboost.json", "xgboost_ubj": "xgboost.ubj"}


class TritonPythonModel(Runner):
    def load(self, folder: Path, config: dict[str, Any]) -> None:
        given = {key: value["string_value"] for key, value in config["parameters"].items()}
        if given.get("model_type") not in _FILES or len(config["output"]) > 1:
            need = f"a model_type of {' or '.join(_FILES)}, and one output"
            raise ValueError(f"without Triton's own FIL backend, it must have {need}")
        path = folder / (config.get("default_model_filename") or _FILES[given["model_type"]])
        self._booster = xgboost.Booster(model_file=bytearray(path.read_bytes()))
        objective = json.loads(self._booster.save_config())["learner"]["objective"]["name"]
        self._is_classifier = given.get("is_classifier", given.get("output_class")) == "true"
        if self._is_classifier and objective == "multi:softmax":
            self._booster.set_param("objective", "multi:softprob")
        self._gives_scores = given.get("predict_proba") == "true"
        self._threshold = float(given.get("threshold", 0.5))

    def run(self, inputs: Arrays) -> Arrays:
        rows = inputs["input__0"]
        scores = self._booster.inplace_predict(rows, validate_features=False).reshape(len(rows), -1)
        is_binary = scores.shape[1] == 1
        if self._is_classifier and not self._gives_scores:
            scores = scores > self._threshold if is_binary else scores.argmax(1, keepdims=True)
        elif self._is_classifier and is_binary:
            scores = np.hstack([1 - scores, scores])
        return {"output__0": scores.astype(np.float32)}

"""Writing a model for the llmserve backend into a Triton repository."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInstanceGroup


def folder_name(public_name: str) -> str:
    """Triton names a model after its folder, which cannot hold the slash of `owner/name`."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", public_name.replace("/", "--")).lstrip(".-") or "model"


def write_model(
    folder: Path, arguments: Mapping[str, Any], engine: str, engine_python: Path | None
) -> None:
    config = ModelConfig(backend="llmserve")
    # KIND_MODEL leaves the choice of devices to the engine.
    config.instance_group.add(count=1, kind=ModelInstanceGroup.KIND_MODEL)
    config.parameters["engine"].string_value = engine
    if engine_python:
        config.parameters["engine_python"].string_value = str(engine_python)
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(text_format.MessageToString(config), encoding="utf-8")
    (folder / "1/model.json").write_text(json.dumps(arguments, indent=2) + "\n", encoding="utf-8")

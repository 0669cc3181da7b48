"""Lists the KINDs of `llmserve package`. Recipes are imported on use, so that help stays fast."""

from typing import NamedTuple

from llmserve.worker.engine_table import ENGINES


class Kind(NamedTuple):
    recipe: str
    """Names the function in this package that makes a `Recipe` from `PackageOptions`."""
    is_tensor_model: bool = True


_ENGINE = Kind("language_models.model_json:model_json_recipe", is_tensor_model=False)

KINDS = {
    **{engine: _ENGINE for engine in ENGINES if engine != "synthetic"},  # That one is for tests.
    # This one is for Triton's stock backends, unless `--backend llmserve` asks for the engine.
    "tensorrt-llm": Kind("language_models.tensorrt_llm:tensorrt_llm_recipe", is_tensor_model=False),
    # A catalogue has no recipe: it replaces a file in an existing version.
    "catalog": Kind("", is_tensor_model=False),
    "onnx": Kind("tensor_models.recipes:onnx_recipe"),
    "tensorrt": Kind("tensor_models.recipes:tensorrt_recipe"),
    "torchscript": Kind("tensor_models.recipes:torchscript_recipe"),
    "savedmodel": Kind("tensor_models.recipes:saved_model_recipe"),
    "xgboost": Kind("tensor_models.recipes:xgboost_recipe"),
    "python": Kind("tensor_models.recipes:python_recipe"),
    "ensemble": Kind("tensor_models.ensemble:ensemble_recipe"),
}

"""Works out which of a Triton's models are steps of others."""

from collections.abc import Mapping

from llmserve.backends.loaded import LoadedModel, PipelineParts
from llmserve.backends.tensorrt_llm.core import CoreModel
from llmserve.backends.tensorrt_llm.ensemble import EnsembleOrBls


def find_parts(loaded: Mapping[str, LoadedModel]) -> tuple[dict[str, PipelineParts], set[str]]:
    """Returns each model's parts, and the names of the models that are steps of a text model."""
    parts = {name: _parts_of(model, loaded) for name, model in loaded.items()}
    inner = {
        step.model_name
        for model in loaded.values()
        if model.signature.takes("text_input")
        for step in model.config.ensemble_scheduling.step
    }
    for pipeline in list(parts.values()):
        for core in pipeline.cores:
            inner.add(core.model.name)
            parts[core.model.name] = PipelineParts((), pipeline.others)  # They know its tokenizer.
    return parts, inner


def _parts_of(outer: LoadedModel, loaded: Mapping[str, LoadedModel]) -> PipelineParts:
    signature = outer.signature
    if not EnsembleOrBls.fits(signature):
        return PipelineParts()
    names = [step.model_name for step in outer.config.ensemble_scheduling.step] or [
        *("preprocessing", "postprocessing"),
        signature.parameters.get("tensorrt_llm_model_name", "tensorrt_llm"),
        signature.parameters.get("tensorrt_llm_draft_model_name"),
        signature.parameters.get("multimodal_encoders_name"),
    ]
    parts = [loaded[name] for name in names if name in loaded]
    cores = tuple(part for part in parts if CoreModel.fits(part.signature))
    return PipelineParts(cores, tuple(part for part in parts if part not in cores))

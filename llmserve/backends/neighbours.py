"""Which of a Triton's models are parts of others. No I/O."""

from collections.abc import Mapping
from typing import NamedTuple

from tritonclient.grpc.model_config_pb2 import ModelConfig

from llmserve.backends.tensorrt_llm.core import Core
from llmserve.backends.tensorrt_llm.pipeline import Pipeline
from llmserve.triton.base import ModelVersion
from llmserve.triton.tensors import Signature


class LoadedModel(NamedTuple):
    model: ModelVersion
    config: ModelConfig

    @property
    def signature(self) -> Signature:
        return Signature(self.config)


class PipelineParts(NamedTuple):
    """The models that a TensorRT-LLM pipeline calls."""

    cores: tuple[LoadedModel, ...] = ()
    others: tuple[LoadedModel, ...] = ()

    @property
    def only_wrap_the_core(self) -> bool:
        """With a draft model or a further step, a pipeline is more than a tokenizer."""
        names = [part.model.name for part in self.others]
        wrappers = all("preprocessing" in name or "postprocessing" in name for name in names)
        return len(self.cores) == 1 and len(names) <= 2 and wrappers

    @property
    def adds_special_tokens(self) -> bool:
        settings = (part.signature.parameters.get("add_special_tokens") for part in self.others)
        return next(filter(None, settings), "true").lower() in ("true", "1", "t", "y", "yes")


def arrange(loaded: Mapping[str, LoadedModel]) -> tuple[dict[str, PipelineParts], set[str]]:
    """Each model's parts, and the names of those that are steps of a text model."""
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
    if not Pipeline.fits(signature):
        return PipelineParts()
    names = [step.model_name for step in outer.config.ensemble_scheduling.step] or [
        *("preprocessing", "postprocessing"),
        signature.parameters.get("tensorrt_llm_model_name", "tensorrt_llm"),
        signature.parameters.get("tensorrt_llm_draft_model_name"),
        signature.parameters.get("multimodal_encoders_name"),
    ]
    parts = [loaded[name] for name in names if name in loaded]
    cores = tuple(part for part in parts if Core.fits(part.signature))
    return PipelineParts(cores, tuple(part for part in parts if part not in cores))

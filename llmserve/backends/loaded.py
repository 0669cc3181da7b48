"""Describes a model that Triton has loaded, and the other models that it calls."""

from typing import NamedTuple

from tritonclient.grpc.model_config_pb2 import ModelConfig

from llmserve.triton.base import ModelVersion
from llmserve.triton.tensors import Signature


class LoadedModel(NamedTuple):
    model: ModelVersion
    config: ModelConfig

    @property
    def signature(self) -> Signature:
        return Signature(self.config)


class PipelineParts(NamedTuple):
    """Lists the models that a TensorRT-LLM ensemble or BLS model calls."""

    cores: tuple[LoadedModel, ...] = ()
    others: tuple[LoadedModel, ...] = ()

    @property
    def only_wrap_the_core(self) -> bool:
        """Says whether the other models only tokenize, so that llmserve can call the core model."""
        names = [part.model.name for part in self.others]
        wrappers = all("preprocessing" in name or "postprocessing" in name for name in names)
        return len(self.cores) == 1 and len(names) <= 2 and wrappers

    @property
    def adds_special_tokens(self) -> bool:
        settings = (part.signature.parameters.get("add_special_tokens") for part in self.others)
        return next(filter(None, settings), "true").lower() in ("true", "1", "t", "y", "yes")

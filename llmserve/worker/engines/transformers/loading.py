"""Loads a checkpoint as an embedding, scoring, image or text model, according to its files."""

from llmserve.worker.engines.base import Engine
from llmserve.worker.engines.stats import Measured
from llmserve.worker.engines.transformers.batching import BatchingEngine
from llmserve.worker.engines.transformers.embedding import EmbeddingEngine
from llmserve.worker.engines.transformers.options import Options
from llmserve.worker.engines.transformers.scoring import ScoringEngine
from llmserve.worker.engines.transformers.vision import ARCHITECTURES, VisionEngine
from llmserve.worker.model_kind import is_classifier
from llmserve.worker.spec import LoadError, ModelSpec


async def load(spec: ModelSpec) -> Engine:
    options = spec.parse("transformers", Options)
    config = options.read_json("config.json")
    modules = options.read_json("modules.json")  # sentence-transformers writes this.
    scores = is_classifier(config) and len(modules) <= 1  # An embedding model adds its pooling.
    embeds = bool(modules) and not scores
    takes_images = config.get("model_type") in ARCHITECTURES and not scores
    if spec.adapters and scores:
        raise LoadError("the transformers engine has no adapters for rerankers or classifiers")
    if spec.adapters and (embeds or takes_images):
        raise LoadError("the transformers engine has no adapters for embedding or image models")
    if options.mm_processor_kwargs and not takes_images:
        raise LoadError("this model takes no images: remove 'mm_processor_kwargs' from model.json")
    if scores:
        return Measured(ScoringEngine(options))
    if embeds:
        return Measured(EmbeddingEngine(options))
    if takes_images:
        return Measured(VisionEngine(options))
    engine = BatchingEngine(options, spec.adapters, enable_lora=spec.enable_lora)
    return Measured(engine, engine.cache_usage)

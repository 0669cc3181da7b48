"""Loads a checkpoint as an embedding, image or text model, according to its files."""

from llmserve.worker.engines.base import Engine
from llmserve.worker.engines.stats import Measured
from llmserve.worker.engines.transformers.batching import BatchingEngine
from llmserve.worker.engines.transformers.embedding import EmbeddingEngine
from llmserve.worker.engines.transformers.options import Options
from llmserve.worker.engines.transformers.vision import ARCHITECTURES, VisionEngine
from llmserve.worker.spec import LoadError, ModelSpec


async def load(spec: ModelSpec) -> Engine:
    options = spec.parse("transformers", Options)
    embeds = bool(options.read_json("modules.json"))  # sentence-transformers writes this.
    takes_images = options.read_json("config.json").get("model_type") in ARCHITECTURES
    if spec.adapters and (embeds or takes_images):
        raise LoadError("the transformers engine has no adapters for embedding or image models")
    if options.mm_processor_kwargs and not takes_images:
        raise LoadError("this model takes no images: remove 'mm_processor_kwargs' from model.json")
    if embeds:
        return Measured(EmbeddingEngine(options))
    if takes_images:
        return Measured(VisionEngine(options))
    engine = BatchingEngine(options, spec.adapters, enable_lora=spec.enable_lora)
    return Measured(engine, engine.cache_usage)

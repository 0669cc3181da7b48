"""Recognises a checkpoint that an engine cannot serve, so that every command can say so alike."""

from collections.abc import Mapping
from typing import Any

_AS_TENSORS = "export it to ONNX, and serve it with `llmserve package onnx`"
# transformers ends the name of a model's class with its task.
_KINDS = {
    "ForCTC": "a speech recognition model",
    "ForAudioClassification": "an audio classifier",
    "ForImageClassification": "an image classifier",
    "ForObjectDetection": "an object detector",
    "ForTokenClassification": "a token classifier",
    "ForQuestionAnswering": "an extractive question-answering model",
}
# With these, vLLM makes another kind of model out of a checkpoint.
_CONVERTING_KEYS = ("runner", "convert", "hf_overrides")


def is_classifier(config: Mapping[str, Any]) -> bool:
    """Returns whether this config.json is that of a text classifier or a reranker."""
    return _architecture(config).endswith("ForSequenceClassification")


def unservable_reason(
    engine: str, arguments: Mapping[str, Any], config: Mapping[str, Any], has_modules_json: bool
) -> str | None:
    """Returns one sentence if the engine cannot serve the model. `config` is its config.json."""
    if engine == "synthetic" or not arguments.keys().isdisjoint(_CONVERTING_KEYS):
        return None
    if kind := _kind(engine, config, has_modules_json):
        return (
            f"{arguments['model']} is {kind}, but llmserve's engines serve only decoder-only"
            f" language models, embedding models, rerankers and text classifiers: {_AS_TENSORS}"
        )
    if engine == "tensorrt-llm" and is_classifier(config):
        return (
            f"{arguments['model']} is a text classifier or reranker, which the tensorrt-llm engine"
            " does not serve: use the vllm or transformers engine"
        )
    return None


def _architecture(config: Mapping[str, Any]) -> str:
    return str(next(iter(config.get("architectures") or ()), ""))


def _kind(engine: str, config: Mapping[str, Any], is_sentence_model: bool) -> str | None:
    name = _architecture(config)
    if config.get("is_encoder_decoder") and not name.endswith(tuple(_KINDS)):
        return f"an encoder-decoder model ({name})"
    if is_sentence_model:
        return None
    # vLLM may embed with such a model, where transformers would make it generate nonsense.
    if name.endswith("ForMaskedLM") and engine in ("transformers", "tensorrt-llm"):
        return f"a masked language model ({name})"
    return next((f"{kind} ({name})" for task, kind in _KINDS.items() if name.endswith(task)), None)

"""Translates between `Score` tasks and vLLM's `classify` pooling."""

from collections.abc import Mapping
from typing import Any

from vllm.config import ModelConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.inputs import tokens_input
from vllm.platforms import current_platform
from vllm.pooling_params import PoolingParams

from llmserve.protocol.delta import Delta, Prefill
from llmserve.protocol.errors import InvalidRequest
from llmserve.protocol.tasks import Score
from llmserve.worker.checkpoint import classifier_fields
from llmserve.worker.model_kind import is_classifier
from llmserve.worker.spec import LoadError

_DISTILBERT = "DistilBertForSequenceClassification"


def adapt_to_classifier(arguments: AsyncEngineArgs, config: Mapping[str, Any]) -> None:
    """Changes vLLM's defaults if `config`, which is the model's config.json, is a classifier's."""
    if not is_classifier(config):
        return
    if arguments.dtype == "auto" and current_platform.is_cpu():
        arguments.dtype = "float32"  # Half precision would move scores, and is slow on most CPUs.
    if _DISTILBERT in config["architectures"]:
        ours = {_DISTILBERT: f"{__package__}.vllm_distilbert:{_DISTILBERT}"}
        arguments.model_class_overrides = ours | arguments.model_class_overrides


def expose_logits(arguments: AsyncEngineArgs, config: ModelConfig) -> dict[str, Any] | None:
    """Makes a classifier give logits, and returns its card's fields. Other models get None.

    `use_activation=False` would not do: in vLLM 0.27, it also skips the tanh in BERT's pooler.
    """
    if not is_classifier(config.hf_config.to_dict()) and config.convert_type != "classify":
        return None
    # Other nodes make their own config, which would lack the change.
    if arguments.nnodes > 1 or arguments.data_parallel_address:
        raise LoadError("a reranker or classifier cannot span machines: run a replica on each")
    fields = classifier_fields(config.hf_config)
    config.hf_config.problem_type = "regression"  # For this, vLLM's activation is the identity.
    return fields


def score_arguments(task: Score, tokenizer: Any) -> dict[str, Any]:
    """Returns the prompt and the parameters for `AsyncLLM.add_request`."""
    params = PoolingParams(task="classify", use_activation=True)
    if "token_type_ids" in tokenizer.model_input_names and any(task.segment_ids):
        # vLLM takes only the position at which the second segment starts.
        first = task.segment_ids.rstrip(b"\1")
        if any(first):
            raise InvalidRequest("vLLM cannot take the segment ids of this model's tokenizer.")
        params.extra_kwargs = {"compressed_token_type_ids": len(first)}
    return {"prompt": tokens_input(task.prompt), "params": params}


def score_delta(task: Score, output: Any) -> Delta:
    logits = output.outputs.data.float().cpu().numpy().astype("<f4").tobytes()
    return Delta([], "stop", prefill=Prefill(len(task.prompt), logits=logits))

"""Checks the config.pbtxt of a model on llmserve's backend, or on the stock vLLM backend."""

import shutil
from collections.abc import Iterator, Mapping

from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInstanceGroup

from llmserve.doctor.findings import Finding, warning
from llmserve.doctor.machine import Machine
from llmserve.worker.spec import LoadError, check_parameters

_BATCHING = "the engine batches requests itself, up to max_num_seqs in model.json"


def check_scheduling(config: ModelConfig, machine: Machine) -> Iterator[Finding]:
    """Reports what conflicts with the unbatched, decoupled model that both backends declare."""

    def remove(field: str, reason: str) -> str:
        return f"remove {field} from config.pbtxt: {reason}"

    if config.max_batch_size:
        yield Finding(remove("max_batch_size", _BATCHING))
    if config.HasField("dynamic_batching"):
        is_refused = bool(config.dynamic_batching.preferred_batch_size)  # Triton loads the rest.
        yield Finding(remove("dynamic_batching", _BATCHING), is_refused)
    if config.HasField("sequence_batching"):
        yield Finding(remove("sequence_batching", _BATCHING))
    if config.response_cache.enable:
        yield Finding(remove("response_cache", "Triton cannot cache a model that streams"))
    policy = config.model_transaction_policy
    if config.HasField("model_transaction_policy") and not policy.decoupled:
        yield Finding(remove("model_transaction_policy", "a model that streams must be decoupled"))
    kinds = {group.kind for group in config.instance_group}
    if ModelInstanceGroup.KIND_GPU in kinds and not machine.gpus:
        yield warning("Triton refuses KIND_GPU without a GPU: use KIND_MODEL in config.pbtxt")


def check_own_parameters(parameters: Mapping[str, str]) -> Iterator[Finding]:
    """Checks the parameters of a model that llmserve's own backend serves."""
    try:
        check_parameters(parameters)
    except LoadError as error:
        yield Finding(str(error))
    if (python := parameters.get("engine_python")) and not shutil.which(python):
        yield warning(f"its engine_python, {python}, is not an executable here")

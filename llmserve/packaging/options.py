"""Declares the options of `llmserve package`. The command's flags are generated from them."""
# ruff: noqa: RUF009 (the defaults below are `dataclasses.field` calls)

from dataclasses import dataclass, field, fields
from pathlib import Path
from types import NoneType
from typing import Any

from llmserve.errors import RepositoryError

# Every kind either takes these flags or refuses them with a message of its own.
_COMMON_FLAGS = (
    *("triton_release", "max_batch_size", "version_policy", "dry_run"),
    *("catalog", "prompt_template"),
)


def _flag(metavar: str | None, description: str, default: type = NoneType, **settings: Any) -> Any:
    """Returns a field whose metadata describes its flag. Calling `default` gives its default."""
    metadata = {"metavar": metavar, "help": description, **settings}
    return field(default_factory=default, metadata=metadata)


def _switch(description: str) -> Any:
    return _flag(None, description, bool)


def _count(description: str, default: type = NoneType, envvar: str | None = None) -> Any:
    return _flag("N", description, default, envvar=envvar, min=1, max=2**31 - 1)


@dataclass(frozen=True)
class PackageOptions:
    """Says what to package, and how. A field with a default is set by the flag of its name."""

    kind: str
    source: str
    name: str
    repository: Path

    backend: str | None = _flag(
        "NAME", "Use llmserve (vllm's default) or stock (tensorrt-llm's default)."
    )
    revision: str | None = _flag("REVISION", "Use this commit, tag or branch of a hub model.")
    trust_remote_code: bool = _switch("Let the engine run code that comes with the model.")
    tokenizer: str | None = _flag("ID", "Use this model's tokenizer instead of SOURCE's.")
    copy_weights: bool = _switch("Copy the weights in, so that loading needs no download.")
    adapter: dict[str, str] = _flag("NAME=SOURCE", "Add a LoRA adapter. Repeatable.", dict)
    catalog: str | None = _flag("FILE", "Add items for /v1/retrieve, as CSV, JSONL or Parquet.")
    prompt_template: str | None = _flag("FILE", "Render /v1/retrieve's `features` with this Jinja.")
    version_policy: str | None = _flag("POLICY", "Load latest[:N], all or specific:1,2 versions.")
    engine_arg: dict[str, Any] = _flag("KEY=VALUE", "Pass this to the engine. Repeatable.", dict)
    engine_python: Path | None = _flag("PATH", "Run the engine with this Python interpreter.")
    max_batch_size: int | None = _count("Batch up to N requests.", envvar="TRITON_MAX_BATCH_SIZE")
    context_length: int | None = _count("Limit a prompt and its reply to N tokens in all.")
    tensor_parallel_size: int | None = _count("Split each layer over N GPUs.")
    pipeline_parallel_size: int | None = _count("Split the layers into N pipeline stages.")
    triton_release: str | None = _flag(
        "YY.MM", "Package for this release of Triton.", envvar="NVIDIA_TRITON_SERVER_VERSION"
    )

    build: bool = _switch("Build a TensorRT-LLM engine instead of using the LLM API.")
    quantize: str | None = _flag("FORMAT", "With --build, use fp8, int4-awq or smoothquant.")
    calibration_data: Path | None = _flag("PATH", "Calibrate --quantize or --precision int8 on it.")
    beam_width: int | None = _count("With --build, allow beam search up to this width.")
    speculative_decoding: str | None = _flag("MODE", "With --build, use this mode: lookahead.")
    toolchain: Path | None = _flag("DIR", "Find TensorRT-LLM's own scripts here. [default: /app]")

    input: list[str] = _flag("NAME:TYPE:SHAPE", "Declare an input: x:FP32:-1,3. Repeatable.", list)
    output: list[str] = _flag("NAME:TYPE:SHAPE", "Declare an output. Repeatable.", list)
    no_dynamic_batching: bool = _switch("Run each request to a tensor model by itself.")
    preferred_batch_size: list[int] = _count("Prefer dynamic batches of N. Repeatable.", list)
    max_queue_delay_ms: float | None = _flag("MS", "Wait this long for a fuller dynamic batch.")
    preserve_ordering: bool = _switch("Answer batched requests in the order of their arrival.")
    instances: int | None = _count("Run N instances of a tensor model at once.")
    instance_kind: str | None = _flag("KIND", "Place instances: auto (default), cpu, gpu or model.")
    precision: str | None = _flag("TYPE", "Build a TensorRT plan in fp32 (default), fp16 or int8.")

    dry_run: bool = _switch("Print the commands that would run, and write nothing.")

    @property
    def is_stock(self) -> bool:
        return self.backend == "stock"

    def allow_only(self, what: str, *allowed: str) -> None:
        """Raises `RepositoryError` if a flag was given that does not apply to `what`."""
        for flag, option in FLAGS.items():
            if getattr(self, option.name) and option.name not in (*_COMMON_FLAGS, *allowed):
                raise RepositoryError(f"{flag} does not apply to {what}")

    def engine_arguments(self, implied: dict[str, Any]) -> dict[str, Any]:
        """Returns the `implied` arguments that are set, overridden by `--engine-arg`."""
        if "model" in self.engine_arg:
            raise RepositoryError("give the model as SOURCE, not as an engine argument")
        return {key: value for key, value in implied.items() if value} | self.engine_arg


FLAGS = {f"--{f.name.replace('_', '-')}": f for f in fields(PackageOptions) if f.metadata}

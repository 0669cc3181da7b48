"""`llmserve package`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from llmserve.cli import flags
from llmserve.cli.errors import reported
from llmserve.cli.flags import Number, Text, Texts, switch, valued
from llmserve.runtime.logs import configure_logging

KINDS = (
    "vllm, transformers, tensorrt-llm, catalog,"
    " onnx, tensorrt, torchscript, savedmodel, xgboost, python or ensemble"
)


def _count(about: str, variable: str | None = None) -> Any:
    return Option(
        metavar="N", min=1, max=2**31 - 1, help=about, envvar=variable, show_default=False
    )


def package(
    context: Context,
    kind: Annotated[str, Argument(metavar="KIND", help=f"{KINDS}.")],
    source: Annotated[
        str, Argument(metavar="SOURCE", help="A Hugging Face id, a folder or a file.")
    ],
    name: Annotated[str, valued("NAME", "What clients call it.", "--name")],
    model_repository: Annotated[
        str, Option(metavar="DIR", envvar="TRITON_MODEL_REPOSITORY", help="Made if it is missing.")
    ],
    backend: Annotated[Text, valued("NAME", "For vllm: llmserve (default) or stock.")] = None,
    revision: Annotated[Text, valued("REVISION", "A commit, tag or branch on the hub.")] = None,
    trust_remote_code: Annotated[
        bool, switch("--trust-remote-code", "Run the model's code.")
    ] = False,
    tokenizer: Annotated[Text, valued("ID", "If SOURCE has none, or the wrong one.")] = None,
    copy_weights: Annotated[
        bool, switch("--copy-weights", "So that loading needs no hub.")
    ] = False,
    adapter: Annotated[Texts, valued("NAME=SOURCE", "A LoRA adapter. Repeatable.")] = None,
    catalog: Annotated[
        Text, valued("FILE", "Items for /v1/retrieve: CSV, JSONL or Parquet.")
    ] = None,
    prompt_template: Annotated[Text, valued("FILE", "Jinja, filled by its `features`.")] = None,
    version_policy: Annotated[Text, valued("POLICY", "latest[:N], all or specific:1,2.")] = None,
    engine_arg: Annotated[Texts, valued("KEY=VALUE", "Any other setting. Repeatable.")] = None,
    engine_python: flags.EnginePython = None,
    max_batch_size: Annotated[
        int | None, _count("Requests at once.", "TRITON_MAX_BATCH_SIZE")
    ] = None,
    context_length: Annotated[Number, _count("The most tokens in prompt and reply.")] = None,
    tensor_parallel_size: Annotated[Number, _count("GPUs that share each layer.")] = None,
    pipeline_parallel_size: Annotated[Number, _count("Stages of layers.")] = None,
    triton_release: Annotated[
        Text, Option(metavar="YY.MM", envvar="NVIDIA_TRITON_SERVER_VERSION", help="Its image.")
    ] = None,
    build: Annotated[
        bool, switch("--build", "Build an engine instead of using the LLM API.")
    ] = False,
    quantize: Annotated[Text, valued("FORMAT", "fp8, int4-awq or smoothquant.")] = None,
    calibration_data: Annotated[
        Path | None, valued("PATH", "For --quantize, or --precision int8.")
    ] = None,
    beam_width: Annotated[Number, _count("The widest beam to build for.")] = None,
    speculative_decoding: Annotated[Text, valued("MODE", "lookahead.")] = None,
    toolchain: Annotated[
        Path | None, valued("DIR", "TensorRT-LLM's examples and all_models. [default: /app]")
    ] = None,
    input: Annotated[  # noqa: A002
        Texts, valued("NAME:TYPE:SHAPE", "A tensor, as in x:FP32:-1,3. Repeatable.", "--input")
    ] = None,
    output: Annotated[Texts, valued("NAME:TYPE:SHAPE", "Likewise.")] = None,
    no_dynamic_batching: Annotated[
        bool, switch("--no-dynamic-batching", "Run each request by itself.")
    ] = False,
    preferred_batch_size: Annotated[
        list[int] | None, _count("A size to aim for. Repeatable.")
    ] = None,
    max_queue_delay_ms: Annotated[
        float | None, valued("MS", "How long to wait for a fuller batch.")
    ] = None,
    preserve_ordering: Annotated[
        bool, switch("--preserve-ordering", "Answer requests in their order.")
    ] = False,
    instances: Annotated[Number, _count("Copies of a tensor model that run at once.")] = None,
    instance_kind: Annotated[Text, valued("KIND", "auto (default), cpu, gpu or model.")] = None,
    precision: Annotated[
        Text, valued("TYPE", "For tensorrt: fp32 (default), fp16 or int8.")
    ] = None,
    dry_run: Annotated[bool, switch("--dry-run", "Print the commands, and write nothing.")] = False,
) -> None:
    """Add a model, or a new version of one, to a Triton repository."""
    from llmserve.packaging.package import run_package

    configure_logging("info")
    with reported():
        origin = context.get_parameter_source("max_batch_size")
        run_package(
            context.params, is_batch_size_ambient=bool(origin and origin.name == "ENVIRONMENT")
        )

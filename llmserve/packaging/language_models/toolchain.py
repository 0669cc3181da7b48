"""Makes the commands that turn a checkpoint into an engine with TensorRT-LLM's own tools."""

import shutil
from pathlib import Path

from llmserve.errors import RepositoryError
from llmserve.packaging.language_models.model_json import highest_rank, resolve_adapter
from llmserve.packaging.options import PackageOptions
from llmserve.packaging.steps import Command, CopyModel, Remove, Step
from llmserve.repository.releases import LAST_STABLE_WITH_ENGINES
from llmserve.repository.source import json_of

ENGINE = "engine"

_IN_NVIDIAS_IMAGE = Path("/app")
_DOWNLOAD, _CHECKPOINT = "download", "checkpoint"
_LOOKAHEAD_SIZE = 4
_QUANTIZATIONS = {
    "fp8": ("fp8", "--kv_cache_dtype", "fp8"),
    "int4-awq": ("int4_awq", "--awq_block_size", "128"),
    "smoothquant": ("int8_sq",),
    None: ("full_prec",),
}
# This maps a `model_type` to the folder of its convert_checkpoint.py, if that has the usual flags.
_CONVERTERS = {
    **dict.fromkeys(["llama", "mistral", "mixtral"], "llama"),
    **dict.fromkeys(["qwen2", "qwen2_moe", "qwen3", "qwen3_moe"], "qwen"),
}
# This maps the layers that an adapter may change to TensorRT-LLM's names for them.
LORA_MODULES = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_dense",
    "gate_proj": "mlp_h_to_4h",
    "down_proj": "mlp_4h_to_h",
    "up_proj": "mlp_gate",
}


def build_steps(options: PackageOptions, source: str) -> list[Step]:
    if options.quantize not in _QUANTIZATIONS:
        raise RepositoryError("--quantize must be fp8, int4-awq or smoothquant")
    if options.calibration_data and not options.quantize:
        raise RepositoryError("--calibration-data applies only with --quantize")
    is_local = Path(source).is_dir()
    script, flags = _converter(options, source)
    convert = _python(
        script,
        *("--model_dir", source if is_local else _DOWNLOAD),
        *("--output_dir", _CHECKPOINT, "--dtype", "auto", *flags),
        *("--tp_size", options.tensor_parallel_size or 1),
        *("--pp_size", options.pipeline_parallel_size or 1),
    )
    steps: list[Step] = [convert, _build(options), Remove(_CHECKPOINT)]
    download = CopyModel(source, _DOWNLOAD, options.revision)
    return steps if is_local else [download, *steps, Remove(_DOWNLOAD)]


def adapter_steps(options: PackageOptions, given: str, target: str) -> list[Step]:
    if Path(given, "model.lora_weights.npy").exists():
        return [CopyModel(str(Path(given).resolve()), target)]
    script = _root(options) / "examples/hf_lora_convert.py"
    # The engine may not be built yet. From float32, the frontend rounds once to its type.
    convert = _python(script, "-i", _DOWNLOAD, "-o", target, "--storage-type", "float32")
    return [CopyModel(resolve_adapter(given), _DOWNLOAD), convert, Remove(_DOWNLOAD)]


def llm_api_template(options: PackageOptions) -> Path:
    models = _first_found(options, "all_models/llmapi", "triton_backend/all_models/llmapi")
    return models / "tensorrt_llm"


def lookahead_draft_length(size: int) -> int:
    """Returns the draft length when the window, n-gram and verification set all have `size`."""
    return max(0, size - 2) + (2 * size - 1) * (size - 1)


def _converter(options: PackageOptions, source: str) -> tuple[Path, tuple[object, ...]]:
    """Returns the script that converts the checkpoint, and the flags that only it takes."""
    family = _CONVERTERS.get(json_of(source, "config.json", options.revision).get("model_type", ""))
    if family and not options.quantize:
        folder = _first_found(options, f"examples/models/core/{family}", f"examples/{family}")
        return folder / "convert_checkpoint.py", ()
    # The quantiser reads any family, and can also leave the precision alone.
    data = options.calibration_data
    dataset = ("--calib_dataset", data.resolve()) if data else ()
    flags = ("--qformat", *_QUANTIZATIONS[options.quantize], "--calib_size", 512, *dataset)
    return _root(options) / "examples/quantization/quantize.py", flags


def _build(options: PackageOptions) -> Command:
    if options.speculative_decoding not in (None, "lookahead"):
        raise RepositoryError(
            "--speculative-decoding can build only lookahead: Medusa, EAGLE and ReDrafter need"
            " their own heads, so build such an engine first, and package that"
        )
    if options.speculative_decoding and (options.beam_width or 1) > 1:
        raise RepositoryError("--speculative-decoding cannot be combined with --beam-width")
    flags: dict[str, object] = {
        "checkpoint_dir": _CHECKPOINT,
        "output_dir": ENGINE,
        "gemm_plugin": None if options.quantize == "fp8" else "auto",
        "kv_cache_type": "paged",
        "use_paged_context_fmha": "enable",
        "max_batch_size": options.max_batch_size,
        "max_seq_len": options.context_length,
        "max_beam_width": options.beam_width,
        "max_lora_rank": highest_rank(options.adapter.values()),
        "workers": (options.tensor_parallel_size or 1) * (options.pipeline_parallel_size or 1),
    }
    if options.speculative_decoding:
        flags["speculative_decoding_mode"] = "lookahead_decoding"
        flags["max_draft_len"] = lookahead_draft_length(_LOOKAHEAD_SIZE)
    words = [word for name, value in flags.items() if value for word in (f"--{name}", value)]
    lora = ("--lora_plugin", "auto", "--lora_target_modules", *LORA_MODULES.values())
    arguments = ["trtllm-build", *words, *(lora if options.adapter else ())]
    missing = f"trtllm-build (in TensorRT-LLM up to {LAST_STABLE_WITH_ENGINES})"
    return Command(arguments, None if shutil.which("trtllm-build") else missing)


def _root(options: PackageOptions) -> Path:
    return (options.toolchain or _IN_NVIDIAS_IMAGE).resolve()


def _first_found(options: PackageOptions, *places: str) -> Path:
    paths = [_root(options) / place for place in places]
    return next((path for path in paths if path.exists()), paths[0])


def _python(script: Path, *arguments: object) -> Command:
    missing = None if script.exists() else f"TensorRT-LLM's own {script}"
    return Command(["python3", script, *arguments], missing)

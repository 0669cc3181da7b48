"""Makes TensorRT-LLM's recipes: for a built engine, for building one, and for the LLM API."""

import json
import zlib
from collections.abc import Collection
from pathlib import Path

import yaml

from llmserve.errors import RepositoryError
from llmserve.packaging.language_models import toolchain
from llmserve.packaging.language_models.core_model import core_config, xgrammar_tokenizer_info
from llmserve.packaging.language_models.model_json import highest_rank, resolve_adapter
from llmserve.packaging.options import PackageOptions
from llmserve.packaging.steps import CopyModel, Step
from llmserve.packaging.writer import Contents, Recipe, set_parameters
from llmserve.repository.engine import BuiltEngine
from llmserve.repository.layout import CONFIG, PROFILE_PARAMETER
from llmserve.repository.reader import read_config
from llmserve.repository.releases import NO_LLM_API_ADAPTERS, USE_OWN_ENGINE
from llmserve.repository.source import absolute_source, json_of, resolve_source
from llmserve.triton.declared import inputs_of

_CHECKPOINT_FLAGS = (
    *("revision", "tokenizer", "adapter", "engine_arg", "toolchain", "context_length"),
    *("tensor_parallel_size", "pipeline_parallel_size"),
)


def tensorrt_llm_recipe(options: PackageOptions) -> Recipe:
    folder = Path(options.source).expanduser()
    if BuiltEngine.is_in(folder):
        return _from_engine(options, folder.resolve())
    source = resolve_source(options.source, options.revision)
    if not options.build:
        return _for_llm_api(options, source)
    flags = ("build", "quantize", "calibration_data", "beam_width", "speculative_decoding")
    options.allow_only("building an engine", *_CHECKPOINT_FLAGS, *flags)
    steps = toolchain.build_steps(options, source)
    recipe = _core_recipe(options, options.tokenizer or source, steps)
    return recipe._replace(advice=f"{recipe.advice}; to need no build, {USE_OWN_ENGINE}")


def _from_engine(options: PackageOptions, folder: Path) -> Recipe:
    flags = ("tokenizer", "revision", "copy_weights", "adapter", "engine_arg", "toolchain")
    options.allow_only("an engine that is already built", *flags)
    if not options.tokenizer:
        raise RepositoryError("an engine holds no tokenizer: name its model with --tokenizer")
    engine = BuiltEngine.read(folder)
    if not any(folder.glob("*.engine")):
        raise RepositoryError(f"{folder} has an engine's config.json, but no .engine file")
    if options.adapter and not engine.max_lora_rank:
        raise RepositoryError("--adapter needs an engine that was built with --lora_plugin")
    if options.copy_weights:
        return _core_recipe(options, options.tokenizer, [CopyModel(str(folder), toolchain.ENGINE)])
    return _core_recipe(options, options.tokenizer, [], folder)


def _core_recipe(
    options: PackageOptions, tokenizer: str, steps: list[Step], engine_folder: Path | None = None
) -> Recipe:
    """Returns a core model's recipe. Without `engine_folder`, the steps must produce the engine."""
    tokenizer = absolute_source(tokenizer)
    # In a build, the revision is the checkpoint's.
    revision = None if options.build and options.tokenizer else options.revision
    tokenizer_info = xgrammar_tokenizer_info(tokenizer, revision)
    info_file = f"xgrammar-{zlib.crc32(tokenizer_info.encode()):08x}.json"
    adapters = {name: f"adapter-{number}" for number, name in enumerate(options.adapter, 1)}
    for name, target in adapters.items():
        steps += toolchain.adapter_steps(options, options.adapter[name], target)

    def contents(staged: Path, destination: Path) -> Contents:
        engine = BuiltEngine.read(engine_folder or staged / toolchain.ENGINE)
        final = engine_folder or destination / toolchain.ENGINE
        config = core_config(engine, final, destination.with_name(info_file), options)
        profile = {
            "names": [options.name],
            "context_length": engine.max_seq_len,
            "tokenizer_revision": revision,
            "adapters": {name: str(destination / target) for name, target in adapters.items()},
        }
        # Parameters cross gRPC, so a remote frontend learns the profile too.
        profile = {key: value for key, value in profile.items() if value}
        set_parameters(config, {"tokenizer_dir": tokenizer, PROFILE_PARAMETER: profile})
        return Contents(config, {}, {info_file: tokenizer_info})

    return Recipe(steps, contents)


def _for_llm_api(options: PackageOptions, source: str) -> Recipe:
    what = "the LLM API; add --build for an engine"
    options.allow_only(what, *_CHECKPOINT_FLAGS, "trust_remote_code", "copy_weights")
    adapters = {name: resolve_adapter(given) for name, given in options.adapter.items()}
    targets = {name: f"adapter-{number}" for number, name in enumerate(adapters, 1)}
    steps: list[Step] = [CopyModel(adapters[name], target) for name, target in targets.items()]
    if options.copy_weights:
        steps.append(CopyModel(source, "weights", options.revision))
    template = toolchain.llm_api_template(options)
    has_template = (template / "1/model.py").exists()
    if adapters and has_template and "lora_path" not in inputs_of(read_config(template / CONFIG)):
        raise RepositoryError(NO_LLM_API_ADAPTERS)
    needs_lora_config = adapters and "lora_config" not in options.engine_arg
    lora_config = _lora_config(adapters.values()) if needs_lora_config else None

    def contents(_: Path, destination: Path) -> Contents:
        config = read_config(template / CONFIG)
        config.ClearField("name")
        config.model_transaction_policy.decoupled = True
        set_parameters(config, {PROFILE_PARAMETER: {"names": [options.name]}})
        paths = {name: str(destination / target) for name, target in targets.items()}
        implied = {
            "model": str(destination / "weights") if options.copy_weights else source,
            "backend": "pytorch",
            "revision": not options.copy_weights and options.revision,
            "tokenizer": options.tokenizer and absolute_source(options.tokenizer),
            "trust_remote_code": options.trust_remote_code,
            "max_batch_size": options.max_batch_size,
            "max_seq_len": options.context_length,
            "tensor_parallel_size": options.tensor_parallel_size,
            "pipeline_parallel_size": options.pipeline_parallel_size,
            # Without this, a prompt above `max_num_tokens` is refused, whatever the context length.
            "enable_chunked_prefill": True,
            "lora_config": lora_config,
            "triton_config": {"max_batch_size": 0, "decoupled": True},
        }
        files = {path.name: path.read_text("utf-8") for path in template.glob("1/*.py")}
        files["model.yaml"] = yaml.safe_dump(options.engine_arguments(implied), sort_keys=False)
        return Contents(config, files | ({"multi_lora.json": json.dumps(paths)} if paths else {}))

    missing = [] if has_template else [f"TensorRT-LLM's own {template}"]
    return Recipe(steps, contents, missing)


def _lora_config(adapters: Collection[str]) -> dict[str, object]:
    """Describes the adapters by rank and modules, because `lora_dir` can name only one."""
    for adapter in adapters:
        targets = json_of(adapter, "adapter_config.json").get("target_modules")
        listed = targets if isinstance(targets, list) else []  # It may be a pattern instead.
        layers = {str(target).rpartition(".")[2] for target in listed}
        if layer := min(layers - toolchain.LORA_MODULES.keys(), default=None):
            raise RepositoryError(
                f"the adapter {adapter} changes '{layer}', which is not one of the usual layers:"
                " give its lora_target_modules with --engine-arg lora_config=JSON"
            )
    return {
        "lora_target_modules": list(toolchain.LORA_MODULES.values()),
        "max_lora_rank": highest_rank(adapters),
        **dict.fromkeys(["max_loras", "max_cpu_loras"], len(adapters)),
    }

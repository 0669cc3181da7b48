"""A TensorRT-LLM model: from a built engine, by building one, or for the LLM API."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path

import yaml

from llmserve.packaging.language_models import toolchain
from llmserve.packaging.language_models.core_model import core_config, xgrammar_tokenizer_info
from llmserve.packaging.language_models.model_json import resolve_adapter
from llmserve.packaging.options import PackageOptions
from llmserve.packaging.steps import Copy, Step
from llmserve.packaging.writer import Contents, Recipe
from llmserve.repository.engine import BuiltEngine
from llmserve.repository.errors import RepositoryError
from llmserve.repository.layout import CONFIG, PROFILE_PARAMETER
from llmserve.repository.reader import read_config
from llmserve.repository.source import located, resolve_source

_CHECKPOINT_FLAGS = (
    *("revision", "tokenizer", "adapter", "engine_arg", "toolchain", "context_length"),
    *("tensor_parallel_size", "pipeline_parallel_size"),
)


def tensorrt_llm_recipe(options: PackageOptions) -> Recipe:
    folder = Path(options.source).expanduser()
    if BuiltEngine.is_in(folder):
        return _from_engine(options, folder.resolve())
    source = resolve_source(options.source, options.revision)
    return _by_building(options, source) if options.build else _for_llm_api(options, source)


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
        return _core_recipe(options, options.tokenizer, [Copy(str(folder), toolchain.ENGINE)], [])
    return _core_recipe(options, options.tokenizer, [], [], folder)


def _by_building(options: PackageOptions, source: str) -> Recipe:
    flags = ("build", "quantize", "calibration_data", "beam_width", "speculative_decoding")
    options.allow_only("building an engine", *_CHECKPOINT_FLAGS, *flags)
    return _core_recipe(
        options, options.tokenizer or source, *toolchain.build_steps(options, source)
    )


def _core_recipe(
    options: PackageOptions,
    tokenizer: str,
    steps: list[Step],
    missing: list[str],
    at: Path | None = None,
) -> Recipe:
    """`at` is the engine's folder, unless the steps put it in the version's."""
    tokenizer = located(tokenizer)
    # In a build, the revision is the checkpoint's.
    revision = None if options.build and options.tokenizer else options.revision
    guide = xgrammar_tokenizer_info(tokenizer, revision)
    guide_file = f"xgrammar-{zlib.crc32(guide.encode()):08x}.json"
    adapters = {name: f"adapter-{number}" for number, name in enumerate(options.adapter, 1)}
    for name, target in adapters.items():
        more_steps, more_missing = toolchain.adapter_steps(options, options.adapter[name], target)
        steps, missing = steps + more_steps, missing + more_missing

    def contents(staged: Path, destination: Path) -> Contents:
        engine = BuiltEngine.read(at or staged / toolchain.ENGINE)
        final = at or destination / toolchain.ENGINE
        config = core_config(engine, final, destination.with_name(guide_file), options)
        config.parameters["tokenizer_dir"].string_value = tokenizer
        profile = {
            "names": [options.name],
            "context_length": engine.max_seq_len,
            "tokenizer_revision": revision,
            "adapters": {name: str(destination / target) for name, target in adapters.items()},
        }
        config.parameters[PROFILE_PARAMETER].string_value = _profile(profile)
        return Contents(config, {}, {guide_file: guide})

    return Recipe(steps, contents, list(dict.fromkeys(missing)))


def _for_llm_api(options: PackageOptions, source: str) -> Recipe:
    what = "the LLM API; add --build for an engine"
    options.allow_only(what, *_CHECKPOINT_FLAGS, "trust_remote_code", "copy_weights")
    adapters = {name: resolve_adapter(given) for name, given in options.adapter.items()}
    targets = {name: f"adapter-{number}" for number, name in enumerate(adapters, 1)}
    steps: list[Step] = [Copy(adapters[name], target) for name, target in targets.items()]
    if options.copy_weights:
        steps.append(Copy(source, "weights", options.revision))
    template = toolchain.llm_api_template(options)

    def contents(_: Path, destination: Path) -> Contents:
        config = read_config(template / CONFIG)
        config.ClearField("name")
        config.model_transaction_policy.decoupled = True
        config.parameters[PROFILE_PARAMETER].string_value = _profile({"names": [options.name]})
        paths = {name: str(destination / target) for name, target in targets.items()}
        implied = {
            "model": str(destination / "weights") if options.copy_weights else source,
            "backend": "pytorch",
            "revision": not options.copy_weights and options.revision,
            "tokenizer": options.tokenizer and located(options.tokenizer),
            "trust_remote_code": options.trust_remote_code,
            "max_batch_size": options.max_batch_size,
            "max_seq_len": options.context_length,
            "tensor_parallel_size": options.tensor_parallel_size,
            "pipeline_parallel_size": options.pipeline_parallel_size,
            "lora_config": {"lora_dir": list(paths.values())} if paths else None,
            "triton_config": {"max_batch_size": 0, "decoupled": True},
        }
        files = {path.name: path.read_text("utf-8") for path in template.glob("1/*.py")}
        files["model.yaml"] = yaml.safe_dump(options.engine_arguments(implied), sort_keys=False)
        return Contents(config, files | ({"multi_lora.json": json.dumps(paths)} if paths else {}))

    missing = [] if (template / "1/model.py").exists() else [f"TensorRT-LLM's own {template}"]
    return Recipe(steps, contents, missing)


def _profile(fields: Mapping[str, object]) -> str:
    """Parameters cross gRPC, so a remote frontend learns these too."""
    return json.dumps({name: value for name, value in fields.items() if value})

"""The checks of one model's files."""

import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from tritonclient.grpc.model_config_pb2 import ModelInstanceGroup

from llmserve.doctor.arguments import unknown_keys
from llmserve.doctor.findings import Finding, warning
from llmserve.doctor.gpus import Claim, too_few_gpus
from llmserve.doctor.machine import Machine, Package, locate
from llmserve.repository.engine import BuiltEngine
from llmserve.repository.errors import RepositoryError
from llmserve.repository.reader import PLACEHOLDER, StoredModel, read_plain_utf8, settings_in
from llmserve.repository.releases import LAST_WITH_ENGINES, RELEASES, base_version, has_engines
from llmserve.triton.process import is_plain
from llmserve.triton.tensors import parameters_of
from llmserve.worker.spec import LoadError, ModelSpec

_USUAL_FRACTION = 0.9
_NO_DEFAULT = ("gpt_model_path", "gpt_model_type")
_MULTI_NODE_KEYS = ("nnodes", "distributed_executor_backend", "data_parallel_address")

Result = Finding | Claim


class ModelChecks:
    def __init__(
        self, model: StoredModel, machine: Machine, default_parameters: Mapping[str, str]
    ) -> None:
        self._model = model
        self._machine = machine
        self._parameters = {**default_parameters, **parameters_of(model.config)}

    @property
    def is_stock_vllm(self) -> bool:
        return self._model.config.backend == "vllm" and self._machine.has_stock_backend

    @property
    def is_tensorrt_engine(self) -> bool:
        return "gpt_model_path" in self._model.config.parameters

    def run(self) -> Iterator[Result]:
        yield from self._layout()
        yield from self._placeholders()
        try:
            for folder in self._model.served_folders:
                if self._model.config.backend in ("vllm", "llmserve"):
                    yield from self._model_json(folder)
                elif (folder / "model.yaml").exists() and (folder / "helpers.py").exists():
                    yield from self._llm_api(folder)
            if self.is_tensorrt_engine and "gpt_model_path" in self._parameters:
                yield from self._engine(Path(self._parameters["gpt_model_path"]))
        except (LoadError, RepositoryError) as error:
            yield Finding(str(error))

    def _layout(self) -> Iterator[Finding]:
        model = self._model
        if not is_plain(model.name):
            yield Finding("rename its folder, using only letters, digits, '.', '_' and '-'")
        if model.config.name not in ("", model.name):
            yield Finding(f"config.pbtxt calls it '{model.config.name}': name it as its folder is")
        if not model.served_folders:
            yield Finding("it has no version to load: add a folder called 1, even an empty one")

    def _placeholders(self) -> Iterator[Finding]:
        config = self._model.config
        values = {key: value.string_value for key, value in config.parameters.items()}
        unfilled = sorted(key for key, value in values.items() if PLACEHOLDER.search(value))
        vital = (*_NO_DEFAULT, *(() if self.is_tensorrt_engine else ("tokenizer_dir",)))
        needed = [values[key] for key in unfilled if key in vital]
        if needed := needed + PLACEHOLDER.findall(config.backend):
            yield Finding(
                f"config.pbtxt still has the placeholders {', '.join(needed)}: fill them in"
            )
        elif unfilled:
            more = f" and {len(unfilled) - 3} more" if len(unfilled) > 3 else ""
            yield warning(f"placeholders leave {', '.join(unfilled[:3])}{more} at their defaults")

    def _model_json(self, folder: Path) -> Iterator[Result]:
        arguments = ModelSpec.read(self._model.name, folder).arguments
        if self._model.config.backend == "vllm":
            yield from self._for_the_stock_backend(folder, arguments)
        engine, vllm = self._engine_of_model_json()
        yield from unknown_keys(arguments, engine, vllm)
        if engine != "vllm" or (vllm and "cpu" in vllm.version):
            return
        sizes = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
        needed = _product(arguments, *sizes)
        if not any(arguments.get(key) not in (None, "mp", "uni", 1) for key in _MULTI_NODE_KEYS):
            yield from too_few_gpus(needed, self._machine.gpus)
        fraction = _number(arguments.get("gpu_memory_utilization"), _USUAL_FRACTION)
        for group in self._model.config.instance_group or [ModelInstanceGroup(count=1)]:
            is_placed = self.is_stock_vllm and group.kind == ModelInstanceGroup.KIND_GPU
            if is_placed and needed > 1:
                yield Finding("KIND_GPU is for one GPU: use KIND_MODEL in config.pbtxt")
            every = group.gpus or range(max(1, self._machine.gpus))
            for devices in [[gpu] for gpu in every] if is_placed else [list(range(needed))]:
                yield from [Claim(self._model.name, devices, fraction)] * max(1, group.count)

    def _for_the_stock_backend(
        self, folder: Path, arguments: Mapping[str, Any]
    ) -> Iterator[Finding]:
        try:
            for path in folder.glob("*.json"):
                read_plain_utf8(path)
        except RepositoryError as error:
            yield Finding(f"for the stock backend, {error}", self.is_stock_vllm)
        if arguments.get("reasoning_parser"):
            yield warning("with 'reasoning_parser', vLLM puts off enforcing constraints: remove it")

    def _engine_of_model_json(self) -> tuple[str, Package | None]:
        machine = self._machine
        if self.is_stock_vllm:
            shipped = RELEASES.get(machine.triton_release or "")
            return "vllm", machine.vllm or (shipped and Package(shipped.vllm))
        engine = self._parameters.get("engine", "auto")
        if engine not in ("auto", "vllm"):
            return engine, None
        named = machine.vllm if machine.vllm and not machine.vllm.root else None
        vllm = named or locate(self._parameters.get("engine_python", sys.executable), "vllm")
        is_meant = self._model.config.backend == "vllm" or (vllm and machine.gpus)
        if engine == "vllm" or is_meant or (vllm and "cpu" in vllm.version):
            return "vllm", vllm
        return ("auto" if vllm else "transformers"), vllm

    def _llm_api(self, folder: Path) -> Iterator[Result]:
        try:
            yaml.safe_load((folder / "model.yaml").read_bytes())
        except yaml.YAMLError as error:
            yield Finding(f"model.yaml is not valid YAML: {' '.join(str(error).split())}")
            return
        arguments = settings_in(folder / "model.yaml")
        needed = _product(arguments, "tensor_parallel_size", "pipeline_parallel_size")
        yield from too_few_gpus(needed, self._machine.gpus)
        cache = arguments.get("kv_cache_config")
        share = cache.get("free_gpu_memory_fraction") if isinstance(cache, dict) else None
        yield Claim(self._model.name, range(needed), _number(share, _USUAL_FRACTION), True)

    def _engine(self, folder: Path) -> Iterator[Result]:
        engine, machine = BuiltEngine.read(folder), self._machine
        shipped = RELEASES.get(machine.triton_release or "")
        runtime = machine.tensorrt_llm.version if machine.tensorrt_llm else shipped and shipped[1]
        if runtime and not has_engines(runtime):
            yield Finding(
                f"TensorRT-LLM {runtime} runs no engines; {LAST_WITH_ENGINES} was the last that"
                " did: package the checkpoint for the LLM API"
            )
        elif runtime and base_version(runtime) != base_version(engine.version):
            yield Finding(
                f"its engine was built by TensorRT-LLM {engine.version}, and would run on"
                f" {runtime}: rebuild it in the image that serves it"
            )
        guide = self._parameters.get("xgrammar_tokenizer_info_path")
        if guide and "guided_decoding_backend" in self._parameters and not Path(guide).exists():
            yield Finding(f"{guide} does not exist: if the repository has moved, package it again")
        yield from too_few_gpus(engine.world_size, machine.gpus)
        listed = self._parameters.get("gpu_device_ids", "").partition(";")[0].split(",")
        devices = [int(each) for each in listed if each.strip().isdigit()]
        share = _number(self._parameters.get("kv_cache_free_gpu_mem_fraction"), _USUAL_FRACTION)
        yield Claim(self._model.name, devices or range(engine.world_size), share, True)


def _number(given: Any, default: float) -> float:
    try:
        return float(given)
    except (TypeError, ValueError):
        return default


def _product(arguments: Mapping[str, Any], *keys: str) -> int:
    return math.prod(int(_number(arguments.get(key), 1)) for key in keys)

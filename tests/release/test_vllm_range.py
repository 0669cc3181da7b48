"""Checks the vLLM engine's imports and keywords against the oldest and newest supported vLLM.

The official wheels need a GPU to run, so they are only read.
"""

import ast
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from llmserve.doctor.vllm_table import vllm_arguments
from llmserve.protocol.tasks import Sampling
from llmserve.repository.parser_names import VLLM_REASONING_PARSERS, VLLM_TOOL_CALL_PARSERS
from llmserve.runtime.settings import Settings
from llmserve.runtime.vllm_options import option_kinds
from llmserve.worker.placement import PARALLEL_SIZES

ROOT = Path(__file__).parents[2]
OLDEST, NEWEST = "0.27.1", "0.35.0"
ENGINE = ast.parse("".join(map(Path.read_text, ROOT.glob("llmserve/worker/engines/vllm*.py"))))
IMPORTS = {
    alias.name: node.module
    for node in ast.walk(ENGINE)
    if isinstance(node, ast.ImportFrom) and node.module.startswith("vllm")
    for alias in node.names
}
# The engine uses these without importing them by name.
MEMBERS = {
    ("vllm.v1.engine.async_llm", "AsyncLLM"): {
        *("from_vllm_config", "add_request", "get_tokenizer", "errored", "shutdown"),
        *("abort", "add_lora", "remove_lora", "get_supported_tasks"),
    },
    ("vllm.config.model", "ModelConfig"): {
        *("try_get_generation_config", "generation_config", "override_generation_config"),
        *("max_model_len", "get_vocab_size", "embedding_size", "hf_config"),
        *("get_hidden_size", "get_total_num_hidden_layers"),
    },
    ("vllm.engine.arg_utils", "EngineArgs"): {
        "served_model_name",
        "structured_outputs_config",
        "enable_lora",
        "max_loras",
        "model_class_overrides",
        "create_model_config",
        *("create_engine_config", "aggregate_engine_logging", "disable_log_stats"),
        *("nnodes", "node_rank", "master_addr", "master_port"),
        *PARALLEL_SIZES,
    },
    ("vllm.v1.engine", "EngineCoreOutput"): {"request_id", "new_token_ids", "finish_reason"},
    ("vllm.v1.engine.output_processor", "RequestOutputCollector"): {"put", "get_nowait"},
    ("vllm.renderers.base", "BaseRenderer"): {"render_cmpl_async"},
    ("vllm.multimodal.processing.context", "BaseProcessingInfo"): {"allowed_mm_limits"},
    ("vllm.model_executor.models.interfaces", "SupportsMultiModal"): {"get_placeholder_str"},
    ("vllm.config.scheduler", "SchedulerConfig"): {"policy"},
    ("vllm.pooling_params", "PoolingParams"): {"extra_kwargs"},
    ("vllm.usage.usage_lib", "UsageContext"): {"OPENAI_API_SERVER"},
    ("vllm.outputs", "CompletionOutput"): {"token_ids", "logprobs", "finish_reason"},
    ("vllm.platforms.interface", "Platform"): {"is_unspecified", "is_cpu", "is_rocm"},
    ("vllm.sampling_params", "RequestOutputKind"): {"DELTA"},
}


def bindings(body):
    for node in body:
        match node:
            case (
                ast.ClassDef(name=name)
                | ast.FunctionDef(name=name)
                | ast.AsyncFunctionDef(name=name)
            ):
                yield name, node
            case ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]):
                yield name, node
            case ast.ImportFrom(names=aliases):
                yield from ((alias.asname or alias.name, node) for alias in aliases)
            case ast.If():
                yield from bindings(node.body + node.orelse)


@pytest.fixture(scope="module", params=[OLDEST, NEWEST])
def find(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    download = ["download", "--quiet", "--no-deps", "--dest", folder, f"vllm=={request.param}"]
    subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    (path,) = folder.glob("*.whl")

    def find(module, name):
        stem = module.replace(".", "/")
        for file in {f"{stem}.py", f"{stem}/__init__.py"}.intersection(wheel.namelist()):
            return dict(bindings(ast.parse(wheel.read(file)).body)).get(name)
        return None

    with zipfile.ZipFile(path) as wheel:
        yield find
    path.unlink()


def test_these_are_the_ends_of_the_range_that_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    next_minor = int(NEWEST.split(".")[1]) + 1
    assert project["optional-dependencies"]["vllm"] == [f"vllm>={OLDEST},<0.{next_minor}"]


def test_every_import_resolves(find):
    assert len(IMPORTS) > 5
    assert [name for name, module in IMPORTS.items() if not find(module, name)] == []


def test_a_headless_node_is_started_from_parsed_flags_alone(find):
    function = find("vllm.entrypoints.cli.serve", "run_headless")
    assert ast.unparse(function.args) == "args: argparse.Namespace"
    assert "AsyncEngineArgs.from_cli_args(args)" in ast.unparse(function)


def test_the_table_has_every_engine_argument_and_knows_the_switches(find):
    for class_name in ("EngineArgs", "AsyncEngineArgs"):
        for name, node in bindings(find("vllm.engine.arg_utils", class_name).body):
            if isinstance(node, ast.AnnAssign) and not name.startswith("_"):
                is_switch = ast.unparse(node.annotation) in ("bool", "bool | None")
                assert (vllm_arguments()[name].kind == "switch") == is_switch, name


def test_every_option_of_vllms_frontend_is_honoured_or_refused(find):
    modules = ("vllm.entrypoints.common.cli_args", "vllm.entrypoints.openai.cli_args")
    classes = (find(m, name) for m in modules for name in ("BaseFrontendArgs", "FrontendArgs"))
    bodies = (found.body for found in classes if isinstance(found, ast.ClassDef))
    names = {n for body in bodies for n, node in bindings(body) if isinstance(node, ast.AnnAssign)}
    assert len(names) > 40
    assert names - {*option_kinds(), *Settings.model_fields} == set()


def test_a_steps_outputs_can_be_taken_whole(find):
    processor = find("vllm.v1.engine.output_processor", "OutputProcessor")
    methods = dict(bindings(processor.body))
    step = ["engine_core_timestamp", "iteration_stats"]
    for name, first in (
        ("process_outputs", ["self", "engine_core_outputs", *step]),
        ("_update_stats_from_output", ["self", "req_state", "engine_core_output", *step]),
    ):
        assert [argument.arg for argument in methods[name].args.args][: len(first)] == first
    for used in ("self.request_states", "self.stream_interval", "req_state.queue.put("):
        assert used in ast.unparse(processor)
    assert "propagate_error" in methods
    add_request = dict(bindings(find("vllm.v1.engine.async_llm", "AsyncLLM").body))["add_request"]
    keywords = {"request_id", "prompt", "params", "lora_request", "trace_headers", "priority"}
    assert keywords <= {argument.arg for argument in add_request.args.args}
    # The method is looked up at each step, so replacing it on the instance has an effect.
    llm = ast.unparse(find("vllm.v1.engine.async_llm", "AsyncLLM"))
    assert re.search(r"output_processor\.process_outputs\([\w.]+, [\w.]+, [\w.]+(\)|, \w+=)", llm)
    assert "envs.VLLM_V1_OUTPUT_PROC_CHUNK_SIZE" in llm


def test_known_drift_would_be_caught(find):
    assert find("vllm.inputs.data", "TokensPrompt") is None
    assert find("vllm.sampling_params", "GuidedDecodingParams") is None


def test_every_keyword_and_member_exists(find):
    used = {key: set(names) for key, names in MEMBERS.items()}
    for node in ast.walk(ENGINE):
        if isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("Params"):
            keywords = {keyword.arg for keyword in node.keywords}
            if None in keywords:  # The engine unpacks a `Sampling` there.
                keywords = keywords - {None} | set(Sampling.__struct_fields__)
            used.setdefault((IMPORTS[node.func.id], node.func.id), set()).update(keywords)
    assert "temperature" in used["vllm.sampling_params", "SamplingParams"]
    missing = {key: names - dict(bindings(find(*key).body)).keys() for key, names in used.items()}
    assert {key: names for key, names in missing.items() if names} == {}


@pytest.mark.parametrize(
    ("module", "table", "accepted"),
    [
        ("vllm.tool_parsers", "_TOOL_PARSERS_TO_REGISTER", VLLM_TOOL_CALL_PARSERS),
        ("vllm.reasoning", "_REASONING_PARSERS_TO_REGISTER", VLLM_REASONING_PARSERS),
    ],
)
def test_the_name_of_each_of_vllms_parsers_is_accepted(find, module, table, accepted):
    assert {key.value for key in find(module, table).value.keys} - set(accepted) == set()

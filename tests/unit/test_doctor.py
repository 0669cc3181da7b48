import codecs
import json
import re
import subprocess
import sys

import pytest
from tritonclient.grpc.model_config_pb2 import ModelConfig
from typer.testing import CliRunner

from llmserve.cli.main import app
from llmserve.doctor.compatibility import check_vllm_backend
from llmserve.doctor.machine import Machine, Package
from llmserve.repository.releases import RELEASES
from tests.formats import corpus
from tests.standins import layout

STOCK = 'backend: "vllm"\ninstance_group [{ count: 1 kind: KIND_MODEL }]\n'


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return layout.write_tokenizer(tmp_path_factory.mktemp("toy") / "model")


@pytest.fixture
def write(tmp_path, source):
    def write(name="m", config=STOCK, **arguments):
        (tmp_path / name / "1").mkdir(parents=True)
        (tmp_path / name / "config.pbtxt").write_text(config)
        (tmp_path / name / "1/model.json").write_text(
            json.dumps({"model": str(source)} | arguments)
        )

    return write


@pytest.fixture
def errors(tmp_path):
    return lambda *flags: doctor("--model-repository", tmp_path, *flags)


def parameters(**values):
    return str(ModelConfig(parameters={k: {"string_value": str(v)} for k, v in values.items()}))


def doctor(*flags):
    result = CliRunner().invoke(app, ["doctor", *map(str, flags)], catch_exceptions=False)
    found = [line for line in result.output.splitlines() if line.startswith("error")]
    assert result.exit_code == bool(found), result.output
    return "\n".join(found)


@pytest.mark.parametrize(
    ("release", "vllm", "named"),
    [
        ("25.09", "0.11.2", "vllm.engine.metrics"),
        ("25.11", "0.10.2", "StructuredOutputsParams"),
        ("25.12", "0.13.0", "stat_loggers"),
        ("26.01", "0.32.0", "build_1_2_5_buckets"),
        ("26.02", "0.19.0", "vllm.inputs.data"),
        ("2509", "0.11.2", "not a Triton release"),
        ("25.09", "latest", "not a version"),
    ],
)
def test_known_incompatibilities(release, vllm, named):
    assert named in doctor("--triton-release", release, "--vllm-version", vllm)


def test_what_nvidia_ships_together_has_no_finding():
    for release, shipped in RELEASES.items():
        assert (
            list(check_vllm_backend(Machine(0, release, Package(f"{shipped.vllm}+abc.nv25")))) == []
        )
    assert "1.0.0" in doctor("--triton-release", "25.09", "--tensorrt-llm-version", "1.1.0")


def test_a_pair_in_no_table_is_checked_against_its_source(tmp_path):
    sources = {
        "site/vllm/__init__.py": "def __getattr__(name): ...",
        "site/vllm/a/__init__.py": "from .b import Moved\nif 1:\n  import x as y\nelse: z = 1",
        "site/vllm/a/b.py": "class Moved: ...",
        "site/vllm/_C.abi3.so": "",
        "backend/model.py": (
            "import vllm._C, numpy\nfrom vllm import LLM\nfrom vllm.a import Moved, b, y, z, Gone\n"
            "try:\n  import vllm.optional\nexcept ImportError: pass"
        ),
        "backend/utils/metrics.py": "def late():\n  from vllm.engine.metrics import Stats",
    }
    for name, text in sources.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    machine = Machine(0, "27.01", Package("1.0", tmp_path / "site"), None, tmp_path / "backend")
    messages = [finding.message for finding in check_vllm_backend(machine)]
    named = [message.partition(" imports ")[2].split(",")[0] for message in messages]
    assert named == ["vllm.a.Gone", "vllm.engine.metrics"]


def test_our_own_engines_keys_are_checked_without_loading_torch_or_vllm():
    script = """if True:
        import sys
        from llmserve.doctor.arguments import unknown_keys
        from llmserve.worker.engine_table import ENGINES

        keys = ["model", "enable_lora", "dtype", "step_ms", "swap"]
        for name in (name for name, entry in ENGINES.items() if entry.options):
            print(name, *(found.message.split("'")[1] for found in unknown_keys(keys, name, None)))
        assert not {"torch", "vllm"} & sys.modules.keys()
    """
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert set(lines) >= {
        "transformers step_ms swap",
        "tensorrt-llm step_ms swap",
        "synthetic dtype swap",
    }


def test_the_tensorrt_llm_engine(write, errors, tmp_path):
    config = 'backend: "llmserve"\ninstance_group [{ count: 2 kind: KIND_MODEL }]\n'
    config += parameters(engine="tensorrt-llm")
    cache = {"free_gpu_memory_fraction": 0.6}
    write(config=config, context_parallel_size=2, kv_cache_config=cache)
    assert "needs 2 GPUs" in errors("--gpus", 1)

    def report(gpus):
        flags = ["doctor", "--model-repository", str(tmp_path), "--gpus", gpus]
        return CliRunner().invoke(app, flags).output

    assert "GPU 1 add up to 1.2" in report("2")
    assert "add up" not in report("4")
    assert "llmserve-install-tensorrt-llm" in report("4")
    write("other", config, extra_llm_api_options={"enable_chunked_prefill": False})
    assert "llmserve sets 'enable_chunked_prefill'" in errors("--gpus", 4)


def test_unknown_keys(write, errors):
    write(gpu_memory_utilisation=0.5, disable_log_requests=True)
    assert "did you mean 'gpu_memory_utilization'" in errors()
    assert "disable_log_requests" not in errors("--triton-release", "25.08")
    assert "gave way to 'enable_log_requests'" in errors("--triton-release", "25.09")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": "${dtype}"}, "placeholders ${dtype}"),
        ({"model": "."}, "absolute path"),
        ({"tensor_parallel_size": 1e999}, "'tensor_parallel_size' is inf"),
        ({"gpu_memory_utilization": "90%"}, "expected a number"),
        ({"served_model_name": "other"}, "both served as 'other'"),
    ],
)
def test_a_mistake_in_model_json(write, errors, arguments, message):
    write(**arguments)
    write("other")
    assert message in errors("--triton-release", "26.01")


@pytest.mark.parametrize("backend", ["llmserve", "vllm"])
@pytest.mark.parametrize(
    "line",
    [
        "max_batch_size: 8",
        "dynamic_batching { preferred_batch_size: [4] }",
        "sequence_batching {}",
        "response_cache { enable: true }",
        "model_transaction_policy { decoupled: false }",
    ],
)
def test_scheduling_that_a_text_model_cannot_have(write, errors, backend, line):
    write(config=f'backend: "{backend}"\n{line}')
    advice = f"remove {re.match('[a-z_]+', line)[0]} from config.pbtxt"
    assert advice in errors()
    assert advice in errors("--triton-release", "26.01")


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        (parameters(engine="tgi"), {}, "there is no engine 'tgi'"),
        (parameters(engin="vllm"), {}, "sets the parameter 'engin'"),
        (parameters(engine="synthetic"), {"max_model_len": -1}, "max_model_len"),
        (parameters(engine="transformers"), {"dtype": "half"}, "dtype"),
        (parameters(engine="vllm"), {"reasoning_parser": "qwen"}, "did you mean qwen3"),
        (parameters(engine="vllm"), {"structured_outputs_config": "x"}, "sets 'structured_outputs"),
    ],
)
def test_what_llmserves_backend_would_refuse(write, errors, config, arguments, message):
    write(config=f'backend: "llmserve"\n{config}', **arguments)
    assert message in errors()


def test_without_vllm_a_stock_model_is_checked_for_transformers(write, errors, monkeypatch):
    monkeypatch.setattr("llmserve.doctor.model_json.locate", lambda *_: None)
    write("quiet", disable_log_requests=True)
    assert errors() == ""
    write(gpu_memory_utilization=0.5)
    assert "transformers engine cannot honour 'gpu_memory_utilization'" in errors()


def test_parallelism_against_gpus(write, errors):
    write(tensor_parallel_size=2, pipeline_parallel_size=2)
    assert "needs 4 GPUs, and 2 can be seen" in errors("--gpus", 2)
    assert errors("--gpus", 4) == ""


def test_memory_fractions_add_up_on_each_gpu(write, errors):
    write("a", gpu_memory_utilization=0.6)
    write("b", STOCK.replace("KIND_MODEL", "KIND_GPU gpus: [1]"))
    assert errors("--triton-release", "26.01", "--gpus", 2) == ""
    write("c", STOCK.replace("count: 1", "count: 2"), gpu_memory_utilization=0.25)
    found = errors("--triton-release", "26.01")
    assert "GPU 0 add up to 1.1: a (0.6) + c (0.25) + c (0.25)" in found


@pytest.mark.parametrize(
    ("group", "shared"),
    [
        ("count: 2 kind: KIND_MODEL", []),
        ("count: 3 kind: KIND_MODEL", ["0"]),
        ("kind: KIND_GPU gpus: [0, 1]", []),
        ("count: 2", ["0", "1"]),  # Without a kind, Triton makes that many on every GPU.
        ("count: 2 gpus: [1]", ["1"]),
    ],
)
def test_instances_on_llmserves_backend_have_their_own_gpus(write, errors, group, shared):
    write(config=f'{parameters(engine="vllm")}\nbackend: "llmserve" instance_group {{ {group} }}')
    assert re.findall(r"GPU (\d) add up to 1.8", errors("--gpus", 2)) == shared


def test_device_ids_decide_which_models_share_a_gpu(write, errors):
    config = STOCK.replace("vllm", "llmserve") + parameters(engine="vllm")
    write("a", config, device_ids=[0])
    write("b", config, device_ids=[1])
    assert errors("--gpus", 2) == ""
    write("c", config, device_ids=[1])
    assert "GPU 1 add up to 1.8: b (0.9) + c (0.9)" in errors("--gpus", 2)


def test_an_engine_of_another_version(write, errors, source, tmp_path, tmp_path_factory):
    engine = layout.write_engine(tmp_path_factory.mktemp("e") / "engine", "1.1.0")
    write(config=parameters(gpt_model_type="inflight", gpt_model_path=engine))
    (tmp_path / "m/1/model.json").unlink()
    assert "names no tokenizer" in errors("--triton-release", "26.01")
    assert errors("--triton-release", "26.01", "--tokenizer", source) == ""
    write("preprocessing", parameters(tokenizer_dir=source, gpt_model_path="${engine_dir}"))
    assert errors("--triton-release", "26.01") == ""  # TensorRT-LLM's own layout passes.
    found = errors("--triton-release", "26.07")
    assert "built by TensorRT-LLM 1.1.0, and would run on 1.2.1" in found
    assert "runs no engines" in errors("--tensorrt-llm-version", "1.3.0")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("max_batch_size: ${triton_max_batch_size} # ${not_this}", "${triton_max_batch_size}:"),
        (parameters(gpt_model_type="inflight", gpt_model_path="${engine_dir}"), "${engine_dir}"),
        ('backend: "vllm"\nmax_batch_sise: 1', "line 2: "),
        ('name: "other"', "name it as its folder is"),
        ("version_policy { specific { versions: [2] } }", "no version to load"),
    ],
)
def test_a_mistake_in_config_pbtxt(write, errors, config, message):
    write(config=config)
    assert message in errors()


@pytest.mark.parametrize("file", ["config.pbtxt", "1/model.json"])
def test_files_as_windows_saves_them(write, errors, tmp_path, file):
    write()
    path = tmp_path / "m" / file
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert errors("--triton-release", "26.01") == ""
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert "byte order mark" in errors("--triton-release", "26.01")


def test_a_missing_tokenizer_or_template(write, errors, tmp_path, tmp_path_factory):
    model = layout.write_tokenizer(tmp_path_factory.mktemp("toy") / "base", template=None)
    write(model=str(model))
    result = CliRunner().invoke(app, ["doctor", "--model-repository", str(tmp_path)])
    assert (result.exit_code, "has no chat template" in result.output) == (0, True)
    (model / "tokenizer.json").write_text("version https://git-lfs")
    assert "Git LFS pointer" in errors()
    (model / "tokenizer.json").unlink()
    assert "has no tokenizer.json" in errors()


def test_a_models_formats_are_reported(write, tmp_path, tmp_path_factory):
    templates = tmp_path_factory.mktemp("templates")
    for name, source in [("native", "llama.cpp/Qwen3.5-4B"), ("generic", "llama.cpp/LFM2-8B-A1B")]:
        write(
            name,
            model=str(layout.write_tokenizer(templates / name, template=corpus.template(source))),
        )
    output = CliRunner().invoke(app, ["doctor", "--model-repository", str(tmp_path)]).output
    assert re.search("note.*native: native tool calls, .* with tagged arguments", output)
    assert re.search("warning.*generic: its template has tools, but it gets the generic", output)

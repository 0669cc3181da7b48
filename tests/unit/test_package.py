import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from typer.testing import CliRunner

from llmserve.cli.main import app
from llmserve.errors import RepositoryError
from llmserve.packaging.language_models.model_json import model_json_recipe
from llmserve.packaging.options import PackageOptions
from llmserve.packaging.writer import add_version
from llmserve.repository.reader import StoredModel
from llmserve.repository.rollout import plan_for
from llmserve.triton.tensors import parameters_of
from tests.standins import layout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return layout.write_tokenizer(tmp_path_factory.mktemp("toy") / "a model")


@pytest.fixture
def repository(tmp_path):
    return tmp_path / "models"


@pytest.fixture
def package(repository, source):
    def run(kind, *flags, source=source, name="m", status=0, env=None):
        words = ["package", kind, source, "--name", name, "--model-repository", repository, *flags]
        result = CliRunner().invoke(app, list(map(str, words)), env=env, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def test_a_repeat_adds_a_version_and_overwrites_nothing(package, repository):
    package("vllm", "--version-policy", "all")
    before = files(repository)
    package("vllm", "--context-length", 64, env={"TRITON_MAX_BATCH_SIZE": "8"})
    after = files(repository)
    second = json.loads(after.pop("m/2/model.json"))
    assert json.loads(after.pop("m.rollout.json"))["live"] == 1
    assert after == before
    assert second["served_model_name"] == "m"
    assert (second["max_model_len"], second["max_num_seqs"]) == (64, 8)
    assert len(StoredModel.read(repository / "m").served_folders) == 2
    assert "never overwritten" in package("vllm", "--version-policy", "latest", status=1)


@pytest.mark.parametrize(
    ("policy", "plan"),
    [((), {"m": [1]}), (("--version-policy", "latest"), {"m": None})],
    ids=["held", "latest"],
)
def test_a_new_version_is_not_loaded_unless_the_policy_is_latest(package, repository, policy, plan):
    package("vllm", *policy)
    assert ("models promote m" in package("vllm")) is not bool(policy)
    package("vllm")
    assert plan_for(repository, "m") == plan


@pytest.mark.parametrize("content", ["", '{"live": 7}', '{"format": 2, "live": 1}'])
def test_a_bad_rollout_file_is_an_error_and_not_the_newest_version(package, repository, content):
    package("vllm")
    (repository / "m.rollout.json").write_text(content)
    with pytest.raises(RepositoryError, match=r"m\.rollout\.json"):
        plan_for(repository, "m")


def test_a_version_that_needs_another_config_is_another_triton_model(package, repository):
    for kind in ("vllm", "transformers", "transformers"):
        package(kind)
    assert sorted(files(repository)) == [
        *("m.rollout.json", "m/1/model.json", "m/config.pbtxt"),
        *("m@2/2/model.json", "m@2/3/model.json", "m@2/config.pbtxt"),
    ]


def test_packagers_at_once_each_get_a_version(repository, source):
    recipe = model_json_recipe(PackageOptions("vllm", str(source), "m", repository))
    with ThreadPoolExecutor(8) as pool:
        written = list(pool.map(lambda _: add_version(repository, "m", recipe).name, range(8)))
    assert sorted(written) == list("12345678")


@pytest.mark.parametrize("backend", ["llmserve", "stock"])
def test_weights_and_adapters_are_copied_to_where_the_backend_looks(
    package, repository, tmp_path, backend
):
    (tmp_path / "adapter_config.json").write_text('{"r": 24}')
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").symlink_to(tmp_path / "adapter_config.json")
    package("vllm", "--backend", backend, "--copy-weights", "--adapter", f"poet={adapter}")
    version = repository / "m/1"
    arguments = json.loads((version / "model.json").read_text())
    copied = version / json.loads((version / "multi_lora.json").read_text())["poet"]
    assert (version / arguments["model"] / "tokenizer.json").is_file()
    assert not (copied / "adapter_config.json").is_symlink()
    assert arguments["model"].startswith("/") == (backend == "stock")
    assert ("structured_outputs_config" in arguments) == (backend == "stock")
    assert (arguments["enable_lora"], arguments["max_lora_rank"]) == (True, 32)


def test_a_repository_inside_its_source_is_not_copied_into_itself(package, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    for _ in range(2):
        package("transformers", "--copy-weights", source=tmp_path)
    assert list(files(tmp_path / "models/m/2/weights")) == ["config.json"]


def test_an_older_stock_backend_gets_no_key_that_it_lacks(package):
    assert "warning" not in package("vllm", "--backend", "stock", "--triton-release", "25.09")


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        ("tgi", [], "no KIND"),
        ("synthetic", [], "no KIND"),
        ("vllm", ["--backend", "other"], "must be llmserve or stock"),
        ("vllm", ["--quantize", "fp8"], "--quantize does not apply"),
        ("transformers", ["--tensor-parallel-size", 2], "--tensor-parallel-size does not apply"),
        ("transformers", ["--backend", "stock"], "package it as vllm"),
        ("vllm", ["--version-policy", "newest"], "not a version policy"),
        ("vllm", ["--engine-arg", "dtpye=half"], "did you mean 'dtype'"),
        ("vllm", ["--engine-arg", "served_model_name=x"], "as --name"),
        ("vllm", ["--adapter", "poet"], "expected KEY=VALUE"),
        ("vllm", ["--model-repository", "s3://bucket/models"], "s3:// is not supported"),
        ("tensorrt-llm", ["--quantize", "fp8"], "add --build"),
        ("tensorrt-llm", ["--toolchain", "nowhere"], "all_models/llmapi"),
        ("tensorrt-llm", ["--build"], "trtllm-build"),
        ("tensorrt-llm", ["--build"], "to need no build, package the checkpoint with --backend"),
        ("tensorrt-llm", ["--backend", "other"], "must be llmserve or stock"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(package, repository, kind, flags, message):
    assert message in package(kind, *flags, status=1)
    assert not repository.exists()


def test_two_models_cannot_share_a_name_or_a_folder(package, repository):
    package("vllm", name="a/b")
    (repository / "a--b/1/model.json").write_text('{"served_model_name": ["a/b", "taken"]}')
    assert "already served" in package("vllm", name="taken", status=1)
    assert "share a folder" in package("vllm", name="/a--b", status=1)


def test_an_engines_own_config_decides_how_it_is_served(package, repository, source, tmp_path):
    beams = layout.write_engine(tmp_path / "beams", max_beam_width=4, max_batch_size=8)
    package("tensorrt-llm", "--tokenizer", source, "--max-batch-size", 64, source=beams)
    package("tensorrt-llm", "--tokenizer", source, source=beams)
    assert (repository / "m/2").is_dir()
    config = StoredModel.read(repository / "m").config
    assert (config.backend, config.max_batch_size) == ("tensorrtllm", 8)
    assert parameters_of(config).items() >= {
        ("gpt_model_type", "inflight_fused_batching"),
        ("gpt_model_path", str(beams)),
        ("enable_kv_cache_reuse", "true"),
        ("guided_decoding_backend", "xgrammar"),
        ("max_beam_width", "4"),
    }
    drafts = layout.write_engine(tmp_path / "drafts", speculative_decoding_mode=8, max_draft_len=83)
    package("tensorrt-llm", "--tokenizer", source, source=drafts, name="fast")
    parameters = parameters_of(StoredModel.read(repository / "fast").config)
    assert (parameters["decoding_mode"], parameters["lookahead_ngram_size"]) == ("lookahead", "7")
    assert "guided_decoding_backend" not in parameters
    assert "--tokenizer" in package("tensorrt-llm", source=beams, status=1)
    unpaged = layout.write_engine(tmp_path / "unpaged", plugin_config={})
    assert "paged" in package("tensorrt-llm", "--tokenizer", source, source=unpaged, status=1)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "--tensor-parallel-size 2 --pipeline-parallel-size 2",
            ["llama/convert_checkpoint.py", "--tp_size 2 --pp_size 2", "--workers 4"],
        ),
        ("--quantize fp8", ["quantize.py", "--qformat fp8 --kv_cache_dtype fp8"]),
        ("--quantize int4-awq", ["--qformat int4_awq --awq_block_size 128"]),
        ("--quantize smoothquant", ["--qformat int8_sq"]),
        ("--speculative-decoding lookahead", ["lookahead_decoding --max_draft_len 23"]),
    ],
)
def test_a_dry_run_prints_the_commands(package, repository, source, flags, expected):
    output = package("tensorrt-llm", "--build", "--dry-run", *flags.split())
    always = [f"'{source}'", "--use_paged_context_fmha enable", "lacks trtllm-build"]
    for words in expected + always:
        assert words in output
    assert not repository.exists()


def test_a_build_is_packaged_whole_or_not_at_all(package, repository, tmp_path):
    script = tmp_path / "app/examples/models/core/llama/convert_checkpoint.py"
    script.parent.mkdir(parents=True)
    script.write_text("import os; os.mkdir('checkpoint')")
    layout.write_script(tmp_path / "bin/python3", sys.executable, "-S")
    engine = tmp_path / "built"
    layout.write_script(tmp_path / "bin/trtllm-build", "sh", "-c", f"cp -r {engine} engine")
    flags = ("tensorrt-llm", "--build", "--toolchain", tmp_path / "app")
    env = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    assert "failed with status 1: trtllm-build" in package(*flags, env=env, status=1)
    assert [*repository.iterdir(), *tmp_path.glob(".*")] == []
    layout.write_engine(engine)
    package(*flags, env=env)
    parameters = parameters_of(StoredModel.read(repository / "m").config)
    assert parameters["gpt_model_path"] == str(repository / "m/1/engine")
    assert not (repository / "m/1/checkpoint").exists()


def test_the_llm_api_model_takes_upstreams_code_and_our_settings(package, repository, tmp_path):
    layout.write_llm_api(tmp_path / "triton_backend/all_models/llmapi/tensorrt_llm")
    package(
        "tensorrt-llm", "--toolchain", tmp_path, "--tensor-parallel-size", 2, "--revision", "v1"
    )
    settings = yaml.safe_load((repository / "m/1/model.yaml").read_text())
    assert (settings["tensor_parallel_size"], settings["revision"]) == (2, "v1")
    assert settings["triton_config"]["decoupled"] is True
    assert settings["enable_chunked_prefill"] is True
    assert (repository / "m/1/model.py").is_file()


def test_stock_is_the_default_backend_of_tensorrt_llm(package, repository, source, tmp_path):
    layout.write_llm_api(tmp_path / "all_models/llmapi/tensorrt_llm")
    for flags in ((), ("--backend", "stock")):
        package("tensorrt-llm", "--toolchain", tmp_path, *flags)
    assert files(repository / "m/1") == files(repository / "m/2")
    engine = layout.write_engine(tmp_path / "engine")
    package("tensorrt-llm", "--tokenizer", source, "--backend", "stock", source=engine)


def peft_adapter(folder, rank, *layers):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "target_modules": layers}))
    return "--adapter", f"{folder.name}={folder}"


def test_adapters_for_the_llm_api(package, repository, tmp_path):
    for release in ("1.2.1", "1.3.0"):
        layout.write_llm_api(tmp_path / release / "all_models/llmapi/tensorrt_llm", release)
    old, new = (("tensorrt-llm", "--toolchain", tmp_path / name) for name in ("1.2.1", "1.3.0"))
    poet = peft_adapter(tmp_path / "poet", 8, "q_proj")
    legal = peft_adapter(tmp_path / "legal", 128, "model.layers.0.mlp.up_proj")
    fused = peft_adapter(tmp_path / "fused", 8, "qkv_proj")
    assert "only after release 1.2.1" in package(*old, *poet, status=1)
    assert "changes 'qkv_proj'" in package(*new, *fused, status=1)
    assert not repository.exists()

    assert "warning" not in package(*new, *poet, *legal)
    lora = yaml.safe_load((repository / "m/1/model.yaml").read_text())["lora_config"]
    assert {"attn_q", "mlp_gate"} < set(lora.pop("lora_target_modules"))
    assert lora == {"max_lora_rank": 128, "max_loras": 2, "max_cpu_loras": 2}
    package(*new, *fused, "--engine-arg", 'lora_config={"lora_target_modules": ["attn_qkv"]}')


def test_an_adapter_for_an_engine_is_converted_without_rounding(package, tmp_path):
    poet = peft_adapter(tmp_path / "poet", 8, "q_proj")
    assert "--storage-type float32" in package("tensorrt-llm", "--build", "--dry-run", *poet)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("enable_chunked_prefill=false", "refuses prompts above 8192 tokens"),
        ('lora_config={"lora_dir": ["a", "b"]}', "lora_dir that has several adapters"),
    ],
)
def test_settings_that_break_the_llm_api_are_reported(package, tmp_path, argument, message):
    layout.write_llm_api(tmp_path / "all_models/llmapi/tensorrt_llm")
    assert message in package("tensorrt-llm", "--toolchain", tmp_path, "--engine-arg", argument)

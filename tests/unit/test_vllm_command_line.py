"""Checks that a command line or a YAML file that was written for `vllm serve` keeps its meaning."""

import re
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from llmserve.api.root_path import RootPathMiddleware
from llmserve.cli.main import app
from llmserve.protocol.card import ALL_FEATURES
from llmserve.routing.text_model import PromptOptions
from llmserve.runtime.vllm_flags import FlagError, split_flags
from tests.formats.corpus import qwen3
from tests.unit.conftest import Api


@pytest.fixture
def run(monkeypatch):
    """Runs `llmserve serve` without its server, and returns its settings or its error."""
    started = []
    monkeypatch.setattr("llmserve.runtime.server.run_server", started.append)
    monkeypatch.setattr("llmserve.cli.serve.configure_logging", lambda level: None)

    def run(line, **variables):
        result = CliRunner().invoke(app, ["serve", *shlex.split(line)], env=variables)
        assert isinstance(result.exception, SystemExit | None), result.exception
        return result.output if result.exit_code else started.pop()

    return run


@pytest.mark.parametrize(
    ("line", "arguments"),
    [
        (
            "m --max-model-len 32K -tp 2 -q fp8",
            {"max_model_len": 32768, "tensor_parallel_size": 2, "quantization": "fp8"},
        ),
        (
            "--max_model_len=25.6k --enforce-eager m",
            {"max_model_len": 25600, "enforce_eager": True},
        ),
        ("--model m --max-model-len auto --seed -1", {"max_model_len": -1, "seed": -1}),
        (
            "m --no-enable-prefix-caching -O3",
            {"enable_prefix_caching": False, "optimization_level": 3},
        ),
        (
            "m --gpu-memory-utilization .9 --revision 1e5",
            {"gpu_memory_utilization": 0.9, "revision": "1e5"},
        ),
        (
            """m -sc '{"method": "ngram"}' --quantization None""",
            {"speculative_config": {"method": "ngram"}},
        ),
        (
            "m -cc.pass_config.fuse=true -cc.ops+ a,b -cc.size 1k",
            {
                "compilation_config": {
                    "pass_config": {"fuse": True},
                    "ops": ["a", "b"],
                    "size": 1000,
                }
            },
        ),
        (
            "m --cudagraph-capture-sizes 1 2 --device-ids 0,1",
            {"cudagraph_capture_sizes": [1, 2], "device_ids": [0, 1]},
        ),
        ("m --dtype half --engine-arg step_ms=5", {"dtype": "half", "step_ms": 5}),
        ("m --enable-auto-tool-choice --response-role assistant", {}),
        ("m --enable-lora", {"enable_lora": True}),
        ("m --lora-separator -tp --hf-token t --shutdown-timeout 60", {}),
        ("m --kv-cache-memory=1G", {"kv_cache_memory_bytes": 2**30}),
        ("m --kv-cache-dtype-skip-layers 0 1", {"kv_cache_dtype_skip_layers": ["0", "1"]}),
    ],
)
def test_engine_flags(run, line, arguments):
    settings = run(line)
    assert (settings.models, settings.engine_args) == (["m"], arguments)


def test_frontend_flags(run):
    settings = run(
        """m --served_model_name a b --allowed-origins '["*"]' --root-path /llm/ -asc 2
        --lora-modules x=/x '{"name": "y", "path": "/y"}' --allowed-media-domains a.test B.test:81
        --default-chat-template-kwargs '{"enable_thinking": false}' --log-level DEBUG
        --tool-call-parser qwen3_coder --reasoning-parser qwen3 --tokenizer t
        --shutdown-timeout 60""",
        VLLM_API_KEY="k",
    )
    (model,) = settings.each_model()
    assert (model.served_model_name, model.tokenizer) == (["a", "b"], "t")
    assert (model.lora_modules, model.engine_args) == ({"x": "/x", "y": "/y"}, {})
    assert (settings.cors_origin, settings.root_path, settings.workers) == (["*"], "/llm", 2)
    assert settings.allowed_media_domains == ["a.test", "b.test:81"]
    assert settings.default_chat_template_kwargs == {"enable_thinking": False}
    assert (settings.api_key, settings.drain_seconds) == (["k"], 60)
    dotted = run("m --default-chat-template-kwargs.enable_thinking false")
    assert dotted.default_chat_template_kwargs == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("line", "models"),
    [
        ("--served-model-name a m", ["m"]),
        ("m --served-model-name a n --served-model-name b", ["m", "n"]),
        ("m --served-model-name a n --served-model-name=b", ["m", "n"]),
        ("--api-key k m", ["m"]),
        ("--port 1 m --served-model-name a b", ["m"]),
        ("--served-model-name a b --model m", ["m"]),
        ("m --api-key k owner/n", ["m", "owner/n"]),
        ("--port 1 -- --seed", ["--seed"]),
    ],
)
def test_a_model_may_still_follow_a_flags_value(run, line, models):
    assert run(line).models == models


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --max-model-length 9", "Did you mean --max-model-len?"),
        ("m --max-model-len --port 1", "--max-model-len needs a value"),
        ("m --max-model-len 1.5K", "--max-model-len: expected a number"),
        ("m --enforce-eager=false", "Use --no-enforce-eager"),
        ("m -sc {method:ngram}", "--speculative-config: this is not valid JSON"),
        ("m -sc {} -sc.method ngram", "either whole or key by key"),
        ("m --dtype half --engine-arg dtype=float", "set there already"),
        ("m --uds /tmp/socket", "--uds cannot be honoured: put a reverse proxy"),
        ("m --enable-force-include-usage", "have clients set 'stream_options'"),
        ("m --lora-modules a", "--lora-modules: expected NAME=PATH"),
        ("m --lora-modules a=/x a=/y", "two adapters are called 'a'"),
        ("m --allowed-media-domains https://a.test", "a host's exact name"),
        ("m --api-key first second", "Repeat --api-key"),
        ("m --api-key sk/first sk/second", "Repeat --api-key"),
        ("m --guided-decoding-backend auto", "dropped --guided-decoding-backend"),
        ("--model-repository . -tp 2", "in a repository, model.json says this"),
    ],
)
def test_a_mistake_gets_the_way_out(run, line, message):
    output = run(line)
    assert message in output
    assert "second" not in output


WORDS = ["m", "1", "--", "-", "=", "", "-O", "-tp", "-cc", "-cc.a", "-cc.a+", "-cc.a.b=1", "-cc."]
WORDS += [
    "-cc.a=1",
    "-cc.a+=b",
    "--port",
    "--api-key",
    "--lora-modules",
    "--no-enforce-eager",
    "--device-ids",
    "--seed.x",
]


@given(st.lists(st.sampled_from(WORDS), max_size=6))
def test_any_command_line_is_read_or_refused(words):
    own_flags = dict.fromkeys(["--port", "--api-key", "--lora-modules"], 1)
    try:
        own, options = split_flags(words, own_flags)
    except FlagError:
        return
    assert set(own) <= set(words)
    assert split_flags(own, own_flags)[1] == {}
    assert options or set(own) == set(words)


def test_vllms_file_and_flags_that_override_it(run, tmp_path):
    (file := tmp_path / "vllm.yaml").write_text(
        "model: m\nport: 8000\nmax-model-len: 8K\ntensor-parallel-size: 4\nrevision: 123\n"
        "no-enable-prefix-caching: true\nenable-auto-tool-choice: true\nlora-modules: [a=/a]\n"
        "speculative-config:\n  method: ngram\n"
    )
    settings = run(f"--config {file} -tp 2")
    assert (settings.models, settings.port, settings.lora_modules) == (["m"], 8000, {"a": "/a"})
    assert settings.engine_args == {
        "max_model_len": 8192,
        "tensor_parallel_size": 2,
        "revision": "123",
        "enable_prefix_caching": False,
        "speculative_config": {"method": "ngram"},
    }


def test_each_model_in_the_file_has_its_own_settings(run, tmp_path):
    (file := tmp_path / "settings.yaml").write_text(
        "dtype: half\nmax-model-len: 1\nmodels:\n- plain\n"
        "- {model: m, served-model-name: own, max-model-len: 2, engine: vllm, chat-template: t}\n"
    )
    plain, own = run(f"--config {file}").each_model()
    assert (plain.name, plain.engine, plain.engine_args["max_model_len"]) == ("plain", "auto", 1)
    assert (own.name, own.engine, own.profile.chat_template) == ("own", "vllm", tmp_path / "t")
    assert own.engine_args == {"dtype": "half", "max_model_len": 2}
    _, own = run(f"--config {file} --max-model-len 3", LLMSERVE_ENGINE="synthetic").each_model()
    assert (own.engine, own.engine_args["max_model_len"]) == ("synthetic", 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("models: [{model: m, port: 1}]", "an item of 'models' in .* unknown setting 'port'"),
        ("models: [{model: m, max-model-length: 1}]", "did you mean 'max_model_len'"),
        ("models: [m, {model: n, tool-call-parser: x}]", "1.tool_call_parser: expected 'auto'"),
        ("models: [{engine: vllm}]", "0.model: Field required"),
        ("models: a\nmodel: b", "'model' in .* set there already"),
        ("model: m\nmiddleware: [a.b]", "'middleware' in .* cannot be honoured"),
    ],
)
def test_a_mistake_in_the_file(run, tmp_path, content, message):
    (file := tmp_path / "settings.yaml").write_text(content)
    assert re.search(message, run(f"--config {file}"))


async def test_a_request_overrides_the_default_template_variables():
    defaults = {"enable_thinking": False, "unknown": 1}
    api = Api(qwen3(), PromptOptions(default_chat_template_kwargs=defaults))
    for fields, thinks in (
        ({}, False),
        ({"chat_template_kwargs": {"enable_thinking": True}}, True),
        ({"reasoning_effort": "high"}, True),
    ):
        assert (await api.chat(**fields)).status_code == 200
        assert ("</think>" not in api.prompt) == thinks


async def test_thinking_that_is_on_by_default_is_not_dropped_for_a_constraint():
    options = PromptOptions(default_chat_template_kwargs={"enable_thinking": True})
    api = Api(qwen3(features=ALL_FEATURES - {"grammar"}), options)
    assert (await api.chat(response_format={"type": "json_object"})).status_code == 400


async def test_a_root_path_changes_no_routes_protection():
    api = Api(keys=["k"], restricted={"model-repository": ("x-secret", "s")})
    api.app.add_middleware(RootPathMiddleware, "/llm")
    assert [(await api.get(f"{p}/health")).status_code for p in ("", "/llm")] == [200, 200]
    assert (await api.get("/llm/tokenizer_info")).status_code == 401
    api.headers["authorization"] = "Bearer k"
    paths = ["/llm/tokenizer_info", "/llm/v1/models", "/llm/llm/v1/models"]
    assert [(await api.get(path)).status_code for path in paths] == [200, 401, 404]
    assert (await api.get("/llm/openapi.json")).json()["servers"] == [{"url": "/llm"}]


def test_a_shared_tokenizer_leaves_each_of_several_models_its_own(run, tmp_path):
    (file := tmp_path / "c.yaml").write_text("models: [{model: a, tokenizer: own}, {model: b}]")
    models = run(f"--config {file} --tokenizer shared").each_model()
    assert [model.tokenizer for model in models] == ["own", None]

import re
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import pytest
from typer.testing import CliRunner

import llmserve
from llmserve.cli.main import app
from llmserve.errors import UsageError
from llmserve.runtime import layers
from llmserve.runtime.declaration import Section, Setting
from llmserve.runtime.settings import COMMANDS, ReplicaSettings, Settings

ROOT = Path(__file__).parents[2]

load_settings = partial(layers.load_settings, Settings)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "settings.yaml"


@pytest.fixture
def serve(monkeypatch):
    """Runs `llmserve serve` without its server, and returns the settings that it would have had."""
    started = []
    monkeypatch.setattr("llmserve.runtime.server.run_server", started.append)
    monkeypatch.setattr("llmserve.cli.serve.configure_logging", lambda level: None)

    def serve(*words, **variables):
        result = CliRunner().invoke(app, ["serve", *map(str, words)], env=variables)
        assert result.exit_code == 0, result.output
        return started.pop()

    return serve


def test_one_declaration_gives_a_flag_a_variable_a_key_and_a_reference_entry(
    serve, file, monkeypatch
):
    class Extended(Settings):
        spill_dir: Annotated[Path | None, Setting(Section.LIMITS)] = None
        """Spill to this folder."""

    monkeypatch.setitem(COMMANDS, "serve", Extended)
    file.write_text("spill_dir: c")
    assert serve("m", "--spill-dir", "a").spill_dir == Path("a")
    assert serve("m", LLMSERVE_SPILL_DIR="b").spill_dir == Path("b")
    assert serve("m", "--config", file).spill_dir == file.parent / "c"
    usage = CliRunner().invoke(app, ["serve", "--help"]).output
    assert re.search(r"--spill-dir DIR +Spill to this folder", usage)
    assert re.search(r"`--spill-dir DIR`.*Spill to this folder", reference_page())


def test_aliases_negative_forms_and_repeated_flags(serve):
    settings = serve(
        *("a", "b", "--openai-port", "1", "--no-gpu", "--refuse-unknown-fields"),
        *("--api-key", "x,y", "--api-key", "z", "--engine-arg", "max-model-len=8"),
        *("--openai-restricted-api", "health,metrics", "k", "1"),
        *("--openai-restricted-api", "inference", "k", "2"),
        LLMSERVE_IGNORE_UNKNOWN_FIELDS="true",
    )
    assert settings.model_dump(exclude_unset=True) == {
        "models": ["a", "b"],
        "port": 1,
        "gpu": False,
        "ignore_unknown_fields": False,
        "api_key": ["x,y", "z"],
        "engine_args": {"max_model_len": 8},
        "openai_restricted_api": [(["health", "metrics"], "k", "1"), (["inference"], "k", "2")],
    }


def test_paths_in_the_file_are_relative_to_it_but_a_command_is_not(file, monkeypatch):
    (file.parent / "template").touch()
    interpreter = Path(sys.executable)
    monkeypatch.setenv("PATH", str(interpreter.parent))
    file.write_text(
        f"models: m\nengine_python: {interpreter.name}\nchat_template: template\n"
        "profiles: {m: {chat_template: template, adapters: {poet: lora}}}"
    )
    settings = load_settings({}, {}, file)
    assert (
        settings.chat_template == settings.profiles["m"].chat_template == file.parent / "template"
    )
    assert settings.profiles["m"].adapters == {"poet": str(file.parent / "lora")}
    assert settings.engine_python == interpreter


def test_secrets_stay_out_of_the_repr():
    flags = {"triton_url": "a:1", "api_key": "secret", "admin_key": "secret2"}
    flags |= {"triton_header": "k=secret", "openai_restricted_api": [["health", "k", "secret"]]}
    flags |= {"state_url": "valkey://:secret@127.0.0.1:1"}
    assert "secret" not in repr(load_settings(flags, {}, None))


@pytest.mark.parametrize(
    "url", ["postgres://u:secret@h/db", "sqlite://secret.db", "redis://:a/secret@h", "secret.db"]
)
def test_a_bad_state_url_is_refused_without_being_quoted(url):
    with pytest.raises(UsageError, match="--state-url: expected sqlite:FILE") as caught:
        load_settings({"models": ["m"], "state_url": url}, {}, None)
    assert "secret" not in str(caught.value)


def test_valkey_needs_its_extra_and_has_a_size_limit_of_its_own(monkeypatch):
    flags = {"models": ["m"], "state_url": "rediss://127.0.0.1:1/0"}
    with pytest.raises(UsageError, match="maxmemory"):
        load_settings(flags | {"state_max_bytes": 2**20}, {}, None)
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(UsageError, match="valkey extra"):
        load_settings(flags, {}, None)


def test_a_flag_beats_a_variable_which_beats_the_file(file):
    file.write_text("model_repository: r\nhost: file\nport: 1\nlog-level: error\n")
    variables = {"LLMSERVE_HOST": "variable", "LLMSERVE_PORT": "2"}
    settings = load_settings({"port": 0, "host": None, "api_key": ()}, variables, file)
    assert (settings.port, settings.host, settings.log_level) == (0, "variable", "error")
    assert settings.model_repository == file.parent / "r"
    assert load_settings({"models": ["m"]}, {}, file).model_repository is None


def test_tritons_variables_are_defaults_where_they_apply(tmp_path):
    variables = {
        "TRITON_URL": "gpu:8001",
        "TRITON_HTTP_URL": "gpu:8100",
        "TRITON_MODEL_REPOSITORY": str(tmp_path),
        "TRITON_MAX_BATCH_SIZE": "8",
        "TRITON_GPU_ENABLED": "false",
    }
    remote = load_settings({}, variables, None)
    assert (remote.triton_url, remote.model_repository) == (["gpu:8001"], tmp_path)
    assert remote.triton_metrics_url == ["http://gpu:8002/metrics"]
    own = load_settings({"models": ["m"]}, variables, None)
    assert (own.triton_url, own.max_batch_size, own.gpu, own.kserve_http_port) == (
        [],
        8,
        False,
        8100,
    )
    assert layers.load_settings(ReplicaSettings, {}, variables, None).model_repository == tmp_path


@pytest.mark.parametrize(
    ("flags", "is_bundled", "host"),
    [
        ({}, False, "0.0.0.0"),
        ({}, True, "127.0.0.1"),
        ({"api_key": "k"}, False, "127.0.0.1"),
        ({"openai_restricted_api": [["inference", "k", "v"]]}, False, "127.0.0.1"),
        ({"api_key": "k", "expose_triton": True}, True, "0.0.0.0"),
    ],
)
def test_tritons_keyless_ports_stay_on_loopback(flags, is_bundled, host):
    settings = load_settings({"models": "m", "enable_kserve_frontends": True} | flags, {}, None)
    assert settings.kserve_ports("0.0.0.0", is_bundled=is_bundled).host == host


def test_the_bundled_triton_is_a_replica_on_the_network_only_by_name():
    settings = ReplicaSettings(model_repository="r")
    assert settings.ports("0.0.0.0", is_bundled=False).host == "0.0.0.0"
    with pytest.raises(UsageError, match="--expose-triton"):
        settings.ports("0.0.0.0", is_bundled=True)


def test_engine_arguments_add_up_across_sources(file):
    file.write_text("models: m\nengine_args: {a: 1, b: 1, c: 1}")
    variables = {"LLMSERVE_ENGINE_ARGS": '{"b": 2, "c": 2}'}
    settings = load_settings({"engine_args": ["c=3"]}, variables, file)
    assert settings.engine_args == {"a": 1, "b": 2, "c": 3}


def test_engine_arguments_are_json_where_they_can_be():
    pairs = ["dtype=float32", "max-model-len=64", "enforce_eager=true", "text=a=b"]
    assert load_settings({"models": ["m"], "engine_args": pairs}, {}, None).engine_args == {
        "dtype": "float32",
        "max_model_len": 64,
        "enforce_eager": True,
        "text": "a=b",
    }


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        ({"models": ()}, {}, "either a MODEL"),
        ({"model_repository": "r"}, {}, "either a MODEL"),
        ({"models": (), "model_repository": "r", "engine_args": ["a=1"]}, {}, "only to MODELs"),
        ({"models": (), "model_repository": "gs://b/m"}, {}, "gs:// is not supported"),
        (
            {"models": (), "triton_url": ["http://a:8000"]},
            {},
            "--triton-url: expected the HOST:PORT",
        ),
        ({"models": (), "triton_url": ["a:1"], "in_process": True}, {}, "that llmserve starts"),
        ({"triton_tls": True}, {}, "only with --triton-url"),
        ({"load_model": ["m"]}, {}, "needs --model-control-mode explicit"),
        ({"openai_restricted_api": [["chat", "k", "v"]]}, {}, "'inference'"),
        ({"openai_restricted_api": [["health,health", "k", "v"]]}, {}, "more than once"),
        ({}, {"TRITON_MAX_BATCH_SIZE": "0"}, "TRITON_MAX_BATCH_SIZE: "),
        ({"engine": "tgi"}, {}, "--engine: "),
        ({"engine_args": ["dtype"]}, {}, "--engine-arg: expected KEY=VALUE"),
        ({"engine_python": "/no/python"}, {}, "not an executable"),
        ({"models": ["m", "n"], "served_model_name": ["a"]}, {}, "once for each"),
        ({}, {"LLMSERVE_PORT": "tcp://x"}, "LLMSERVE_PORT: "),
        ({}, {"LLMSERVE_API_KEY": ""}, "LLMSERVE_API_KEY: "),
    ],
)
def test_a_mistake_is_traced_to_its_source(flags, variables, message):
    with pytest.raises(UsageError, match=message):
        load_settings({"models": ["m"]} | flags, variables, None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prot: 1", "did you mean 'port'"),
        ("port: 1\nport: 2", "line 2: 'port' is set twice"),
        ("port: 1\n\thost: a", "line 2"),
        ("- port", "must hold settings"),
        ("profiles: {m: {tokeniser: t}}", "'m' in .* did you mean 'tokenizer'"),
        ("profiles: {m: {context_length: 0}}", "m.context_length: "),
        ("api_key:", "is empty"),
        ("api_key: a\napi-key: b", "both 'api_key' and 'api-key'"),
        ("profiles: {m: {context-length: 1, context_length: 2}}", "'m' in .* sets both"),
        ("port: 1\nserved_model_name: 2026-13-01", "line 2: .* invalid date: put it in quotes"),
        ("served_model_name: 2026-12-01", "read as date, not text: put it in quotes"),
        ("api_key: [a, 1234]", "read as int, not text"),
        ("port: 0x_", "line 1: .* invalid int"),
        ("gpu: !!bool maybe", "line 1: .* invalid bool"),
        ("api_key: {{ key }}", "line 1: .* placeholders"),
        ("port: 1\n---\nport: 2", "line 2: expected a single document"),
        ("chat_template: ~nobody-at-all/template", "'chat_template' in "),
        ("api_key: &keys [*keys]", "'api_key' in "),
        pytest.param("port: " + "[" * 600, "nested too deeply", id="deep"),
        ("admin_key: [a, $ADMIN]", "placeholders: .* LLMSERVE_ADMIN_KEY"),
        ("triton_header: {authorization: Bearer $TOKEN}", "LLMSERVE_TRITON_HEADER"),
        ("openai_restricted_api: [[health, k, '${V}']]", "LLMSERVE_OPENAI_RESTRICTED_API"),
        ("served_model_name: chat-${STAGE}", "LLMSERVE_SERVED_MODEL_NAME"),
    ],
)
def test_a_mistake_in_the_file(file, content, message):
    file.write_text(content)
    with pytest.raises(UsageError, match=message):
        load_settings({"models": ["m"]}, {}, file)


@pytest.mark.parametrize(
    "text",
    [
        *("${API_KEY}", "${API_KEY:-secret}", "sk-${SUFFIX}", "$API_KEY", "$api_key", "$(API_KEY)"),
        *("{{ .Values.key }}", "${{ secrets.KEY }}", "%API_KEY%", "$env:API_KEY", "<your key>"),
        "os.environ/API_KEY",
    ],
)
def test_a_placeholder_is_never_a_key(file, text):
    file.write_text(f"models: m\napi_key: '{text}'")
    with pytest.raises(UsageError, match=r"'api_key' in .* set LLMSERVE_API_KEY") as raised:
        load_settings({}, {}, file)
    assert text not in str(raised.value)
    with pytest.raises(UsageError, match="placeholders"):
        load_settings({}, {"LLMSERVE_API_KEY": text}, file)
    assert load_settings({}, {"LLMSERVE_API_KEY": "pa$$word"}, file).api_key == ["pa$$word"]


@pytest.mark.parametrize("key", ["*hunter2", "!hunter2", "!hunter2!x", "!!int hunter2"])
def test_a_key_that_lacks_its_quotes_is_not_printed(file, key):
    file.write_text(f"api_key: {key}")
    with pytest.raises(UsageError, match=r"line 1: .* in quotes") as raised:
        load_settings({"models": ["m"]}, {}, file)
    assert "hunter" not in str(raised.value)


def test_names_stay_as_written_and_merged_keys_can_be_overridden(file):
    file.write_text(
        "models: m\nprofiles:\n  1.10: &a {context_length: 1}\n"
        "  no: &b {<<: *a, context_length: 2}\n  007: {<<: *b}"
    )
    profiles = load_settings({}, {}, file).profiles
    assert {name: p.context_length for name, p in profiles.items()} == {
        "1.10": 1,
        "no": 2,
        "007": 2,
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(file, encoding):
    file.write_bytes("models: é\r\nport: 1\r\n".encode(encoding))
    assert load_settings({}, {}, file).models == ["é"]


@pytest.mark.parametrize("example", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_the_examples_are_valid(example):
    settings = load_settings({}, {}, example)
    assert settings.models or settings.triton_url or settings.model_repository.is_dir()


def reference_page():
    return runpy.run_path(str(ROOT / "scripts/settings_reference.py"))["page"]()


def test_the_reference_is_up_to_date():
    advice = "docs/settings.md is stale: run `.venv/bin/python scripts/settings_reference.py`"
    assert (ROOT / "docs/settings.md").read_text("utf-8") == reference_page(), advice


def test_the_example_in_the_reference(serve, file):
    page = (ROOT / "docs/settings.md").read_text("utf-8")
    file.write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    flags = re.search(r"serve --config settings.yaml (.*)", page)[1].split()
    settings = serve("--config", file, *flags)
    assert settings.port == 9100
    assert settings.engine_args == {"max_model_len": 4096, "dtype": "float32"}


def test_the_public_python_api():
    assert llmserve.__all__ == ["__version__"]


def test_help_imports_nothing_slow():
    script = "import sys, llmserve.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"pydantic", "fastapi", "grpc", "transformers"} & set(loaded)


def test_the_help_of_serve_imports_no_server():
    command = [sys.executable, "-X", "importtime", "-m", "llmserve", "serve", "--help"]
    loaded = set(subprocess.run(command, capture_output=True, text=True, check=True).stderr.split())
    assert "llmserve.runtime.settings" in loaded
    assert not {"fastapi", "grpc", "huggingface_hub", "numpy", "transformers"} & loaded

"""The settings of `serve` and `triton`: their names, values and precedence in every source."""

import json
import sys

import pytest
import yaml

BOTH = pytest.mark.parametrize("command", ["serve", "triton"])

# These apply only when `serve` is given a MODEL. All the others can go with --triton-url.
FOR_A_MODEL = {
    *("models", "engine_args", "served_model_name", "max_batch_size", "engine", "engine_python"),
    *("gpu", "in_process", "expose_triton", "enable_kserve_frontends"),
    "tritonserver_log_verbose_level",
}
# The values of these add up across sources, so a higher source does not hide an invalid one.
MERGED = {"engine_args", "triton_header"}


def from_schema(schema):
    """Returns a setting's valid values and its invalid ones: its choices, or its bounds."""
    schema = schema.get("anyOf", [schema])[0]
    if choices := schema.get("enum"):
        return choices, ["neither"]
    if schema["type"] == "boolean":
        return [True], ["maybe"]
    if schema["type"] in ("integer", "number"):
        lowest = schema["minimum"] if "minimum" in schema else schema["exclusiveMinimum"] + 1
        highest = [schema["maximum"]] if "maximum" in schema else []
        return [lowest, *highest], [lowest - 1, *(value + 1 for value in highest)]
    if schema.get("format") == "file-path":
        return [__file__], [f"{__file__}.missing"]
    return ["text"], [""]


@pytest.fixture
def examples(release, command, taken_port, tmp_path):
    """Each released setting's valid values and its invalid ones."""
    address, missing = f"127.0.0.1:{taken_port}", str(tmp_path / "missing")
    special = {
        "models": ([missing], [""]),
        "model_repository": ([missing], ["s3://bucket"]),
        "model_control_mode": (["explicit"], ["poll"]),
        "engine_python": ([sys.executable], [missing]),
        "engine_args": ([{"dtype": "auto"}], [{"model": "other"}]),
        "host": (["127.0.0.1"], [""]),
        "port": ([taken_port], [-1, 65536]),
        "metrics_port": ([taken_port], [-1, 65536]),
        "triton_url": ([address, f"grpc://{address}/", f"unix:{missing}"], ["http://a"]),
        "triton_metrics_url": ([address, f"https://{address}/metrics"], ["ftp://a"]),
        "triton_header": ([{"name": "value"}], [{"a name": "value"}]),
        "cors_origin": (["*", "https://example.com"], ["example.com"]),
        "otlp_endpoint": ([f"http://{address}"], ["collector"]),
        "openai_restricted_api": (
            [[["inference,model-repository,metrics,health", "name", "value"]]],
            [[["chat", "name", "value"]]],
        ),
        "profiles": ([{"m": {"context_length": 1}}], [{"m": {"context_length": 0}}]),
        "lora_separator": (["+"], []),
    }
    settings = release["settings"][command]
    return {name: special.get(name) or from_schema(settings[name]) for name in settings}


@pytest.fixture
def valid_sets(examples, command):
    """Sets of settings that go together, which between them have every valid value."""
    groups = [examples.keys()]
    if command == "serve":
        groups = [FOR_A_MODEL | {"port"}, examples.keys() - FOR_A_MODEL]
    return [
        {name: examples[name][0][turn % len(examples[name][0])] for name in sorted(names)}
        for names in groups
        for turn in range(max(len(examples[name][0]) for name in names))
    ]


@pytest.fixture
def as_file(tmp_path):
    def as_file(settings):
        (file := tmp_path / "settings.yaml").write_text(yaml.safe_dump(settings))
        return "--config", file

    return as_file


def as_variables(settings):
    return {
        f"LLMSERVE_{name.upper()}": value if isinstance(value, str) else json.dumps(value)
        for name, value in settings.items()
    }


def as_flags(settings, options):
    flags = {option["name"]: option["flags"][0] for option in options}
    for name, value in settings.items():
        if name == "models":
            yield value
        elif name == "profiles":  # It has no flag.
            continue
        elif value is True:
            yield flags[name]
        elif isinstance(value, dict):
            yield from (word for k, v in value.items() for word in (flags[name], f"{k}={v}"))
        elif isinstance(value, list):
            yield from (word for words in value for word in (flags[name], *words))
        else:
            yield f"{flags[name]}={value}"


@BOTH
def test_valid_values_in_each_source_beat_invalid_ones_in_the_source_below(
    present, release, accepts, command, examples, valid_sets, as_file
):
    for valid in valid_sets:
        flags = list(as_flags(valid, release["commands"][command]))
        dashed = {name.replace("_", "-"): value for name, value in valid.items()}
        invalid = {name: value for name in valid.keys() - MERGED for value in examples[name][1]}
        overridden = {name: value for name, value in invalid.items() if name != "profiles"}
        assert accepts(present, command, *as_file(valid))
        assert accepts(present, command, *as_file(dashed))
        assert accepts(present, command, *as_file(invalid), env=as_variables(valid))
        assert accepts(present, command, *flags, env=as_variables(overridden))


@BOTH
def test_each_invalid_value_is_refused(present, accepts, command, examples, valid_sets, as_file):
    """With the test above, this shows that every key, variable and flag is read."""
    accepted = []
    for name, (_, values) in examples.items():
        valid = next(settings for settings in valid_sets if name in settings)
        for value in values:
            if accepts(present, command, *as_file(valid | {name: value})):
                accepted.append((name, value))
        for variables in (as_variables({name: value}) for value in values[:1]):
            if accepts(present, command, *as_file(valid), env=variables):
                accepted.append(variables)
    assert accepted == []


def test_the_keys_of_a_profile(released, present, release, accepts, taken_port, as_file):
    def accepted(version, profile):
        settings = {"model_repository": "missing", "port": taken_port, "profiles": {"m": profile}}
        return accepts(version, "serve", *as_file(settings))

    schemas = release["settings"]["profile"]
    profile = {name: from_schema(schema)[0][-1] for name, schema in schemas.items()}
    for version in (released, present):
        assert accepted(version, profile | {"adapters": ["poet"]})
        assert accepted(version, profile | {"adapters": {"poet": "folder"}})
        assert not accepted(version, {"no_such_key": 1})


# Each case is a command line, its variables and its settings file, and whether they are accepted.
# No server gets as far as to use an address or a folder.
RULES = {
    "an unknown key is refused": ("serve /m", {}, {"no_such_key": 1}, False),
    "an unknown variable is ignored": ("serve /m", {"LLMSERVE_NO_SUCH_KEY": 1}, {}, True),
    "triton ignores the variables of serve": (
        "triton --model-repository /r",
        {"LLMSERVE_WORKERS": 0},
        {},
        True,
    ),
    "an empty key is refused": ("serve /m", {}, {"api_key": None}, False),
    "a null is as if left out": ("serve /m", {}, {"workers": None}, True),
    "a list is a list": ("serve", {}, {"models": ["/a", "/b"], "api_key": ["a", "b"]}, True),
    "a flag repeats": ("serve /a /b --served-model-name a --served-model-name b", {}, {}, True),
    "a variable is not split at commas": (
        "serve /m",
        {"LLMSERVE_SERVED_MODEL_NAME": "a,b"},
        {},
        True,
    ),
    "a variable that looks like JSON is text": ("serve /m", {"LLMSERVE_API_KEY": 123}, {}, True),
    "a variable may hold KEY=VALUE": ("serve /m", {"LLMSERVE_ENGINE_ARGS": "a=1"}, {}, True),
    "engine arguments add up": (
        "serve /m --engine-arg a=1",
        {"LLMSERVE_ENGINE_ARGS": '{"b": 1}'},
        {"engine_args": {"model": "refused"}},
        False,
    ),
    "headers add up": (
        "serve --triton-url unix:/t --triton-header a=1",
        {},
        {"triton_header": {"is refused": "1"}},
        False,
    ),
    "a higher source of models replaces the others": (
        "serve /m",
        {"LLMSERVE_TRITON_URL": "unix:/t"},
        {"model_repository": "/r"},
        True,
    ),
    "two sources of models conflict": ("serve /m --model-repository /r", {}, {}, False),
    "there must be a source of models": ("serve", {}, {}, False),
    "paths are relative to the file": ("serve /m", {}, {"chat_template": "settings.yaml"}, True),
    "the default control mode is none": ("serve /m --load-model m", {}, {}, False),
    "the default is one worker": ("serve /m --in-process", {}, {}, True),
    "--no-gpu sets gpu": ("serve /m --no-gpu", {"LLMSERVE_GPU": "maybe"}, {}, True),
    "TRITON_URL is a source": ("serve", {"TRITON_URL": "unix:/t"}, {}, True),
    "TRITON_URL yields to MODEL": ("serve /m", {"TRITON_URL": "invalid"}, {}, True),
    "TRITON_URL yields to the file": (
        "serve",
        {"TRITON_URL": "invalid"},
        {"triton_url": "unix:/t"},
        True,
    ),
    "TRITON_MODEL_REPOSITORY is a source": ("serve", {"TRITON_MODEL_REPOSITORY": "/r"}, {}, True),
    "TRITON_MODEL_REPOSITORY beats TRITON_URL for triton": (
        "triton",
        {"TRITON_MODEL_REPOSITORY": "/r", "TRITON_URL": "invalid"},
        {},
        True,
    ),
    "TRITON_MAX_BATCH_SIZE is read": ("serve /m", {"TRITON_MAX_BATCH_SIZE": 0}, {}, False),
    "TRITON_MAX_BATCH_SIZE yields to the file": (
        "serve /m",
        {"TRITON_MAX_BATCH_SIZE": 0},
        {"max_batch_size": 1},
        True,
    ),
    "TRITON_MAX_BATCH_SIZE is only for a MODEL": (
        "serve --model-repository /r",
        {"TRITON_MAX_BATCH_SIZE": 0},
        {},
        True,
    ),
    "TRITON_GPU_ENABLED is read": ("serve /m", {"TRITON_GPU_ENABLED": "maybe"}, {}, False),
    "TRITON_GPU_ENABLED is read by triton": (
        "triton --model-repository /r",
        {"TRITON_GPU_ENABLED": "maybe"},
        {},
        False,
    ),
    "TRITON_GPU_ENABLED is not for a remote Triton": (
        "serve --triton-url unix:/t",
        {"TRITON_GPU_ENABLED": "maybe"},
        {},
        True,
    ),
    "TRITON_HTTP_URL is read": ("serve /m", {"TRITON_HTTP_URL": "127.0.0.1:port"}, {}, False),
}


@pytest.mark.parametrize("rule", RULES)
def test_a_rule(released, present, accepts, taken_port, as_file, rule):
    line, env, settings, expected = RULES[rule]
    port = ("--openai-port" if line.startswith("serve") else "--metrics-port", taken_port)
    for version in (released, present):
        assert accepts(version, *line.split(), *port, *as_file(settings), env=env) == expected


def test_the_released_example_files(released, present, accepts, taken_port, tmp_path):
    files = sorted(released.source.glob("configs/*.yaml"))
    assert len(files) == 4
    (tmp_path / "empty").touch()  # A second obstacle, as these files name real models and hosts.
    obstacles = ("--port", taken_port, "--api-key-file", tmp_path / "empty")
    for file in files:
        assert accepts(present, "serve", "--config", file, *obstacles)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_settings_file_as_windows_saves_it(present, accepts, taken_port, tmp_path, encoding):
    file = tmp_path / "settings.yaml"
    file.write_bytes(f"model_repository: modèles\r\nport: {taken_port}\r\n".encode(encoding))
    assert accepts(present, "serve", env={"LLMSERVE_CONFIG": file})

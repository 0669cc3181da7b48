"""The released commands and flags, and the variables of the commands that have no settings file."""

import re
import socket

import pytest
from packaging.version import Version

from tests.release.upgrade.versions import loopback_address


def test_the_version(present, release):
    version = present.python("-c", "import llmserve; print(llmserve.__version__)").strip()
    assert Version(version) >= Version(release["version"])
    assert present.run("--version") == f"llmserve {version}\n"


def test_every_command_takes_every_released_flag(present, release):
    def parses(command, *words):
        return present.attempt(*command.split(), "--help", *words).status == 0

    refused = []
    for command, options in release["commands"].items():
        assert not parses(command, "--no-such-flag")
        valued = []
        for option in options:
            values = ["1"] * (3 if option["name"] == "openai_restricted_api" else 1)
            for flag in option["flags"] + option["negative_flags"]:
                if not option["is_switch"]:
                    valued.append([flag, *values])
                elif not parses(command, flag):
                    refused.append((command, flag))
        if not parses(command, *(word for words in valued for word in words)):
            refused += [(command, words[0]) for words in valued if not parses(command, *words)]
        assert parses(command), command
    assert refused == []


def help_entries(version, command):
    """Returns each flag's paragraph of a command's help."""
    paragraphs = re.split(r"\n(?= {1,4}--)", version.run(*command.split(), "--help"))
    return {re.match(r"[\w-]*", text.strip())[0]: " ".join(text.split()) for text in paragraphs}


def test_help_gives_the_released_defaults(released, present, release):
    """Most of these defaults are timeouts and limits, which would take minutes to observe."""

    def states(entry, default):
        value = f"{default:g}" if isinstance(default, float) else str(default)
        value = rf"(?<![\w.]){re.escape(value)}(\.0)?(?!\.?\w)"
        stated = rf"default\W+(is |to )?{value}|{value}\W+(the )?default"
        return re.search(stated, re.sub(r"(?<=\d),(?=\d{3})", "", entry), re.IGNORECASE)

    checked = {}
    for command, options in release["commands"].items():
        before, after = help_entries(released, command), help_entries(present, command)
        for option in options:
            setting = release["settings"].get(command, {}).get(option["name"], option)
            flag, default = option["flags"][0], setting.get("default")
            if states(before[flag], default):
                checked[command, flag, default] = after[flag]
    assert ("serve", "--engine-timeout", 300) in checked
    assert {key: entry for key, entry in checked.items() if not states(entry, key[2])} == {}


@pytest.mark.parametrize(
    ("command", "variable"),
    [
        ("doctor", "TRITON_MODEL_REPOSITORY"),
        ("install-triton", "LLMSERVE_CACHE_DIR"),
        ("install-triton", "XDG_CACHE_HOME"),
        ("serve", "LLMSERVE_CONFIG"),
        ("triton", "LLMSERVE_CONFIG"),
    ],
)
def test_a_variable_that_names_a_path(released, present, tmp_path, command, variable):
    (tmp_path / "file").touch()
    impossible = tmp_path / "file/inside"
    for version in (released, present):
        status, output = version.attempt(command, env={variable: impossible})
        assert status == 1
        assert str(impossible) in output


@pytest.mark.parametrize("variable", ["LLMSERVE_MULTIPROC_DIR", "PROMETHEUS_MULTIPROC_DIR"])
def test_the_variables_of_metrics_proxy(released, present, accepts, taken_port, tmp_path, variable):
    env = {"LLMSERVE_PORT": taken_port, "LLMSERVE_TRITON_METRICS_URL": f"127.0.0.1:{taken_port}"}
    for version in (released, present):
        assert accepts(version, "metrics-proxy", env=env | {variable: tmp_path})
        assert not accepts(version, "metrics-proxy", env=env | {variable: tmp_path / "missing"})


def test_the_default_port_of_metrics_proxy(released, present, taken_port):
    host, url = loopback_address(1), f"127.0.0.1:{taken_port}"
    with socket.create_server((host, 9002)):
        for version in (released, present):
            command = ("metrics-proxy", "--triton-metrics-url", url)
            status, output = version.attempt(*command, env={"LLMSERVE_HOST": host})
            assert status == 1
            assert "9002" in output

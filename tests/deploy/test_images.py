"""Checks what can be known of the Dockerfiles without building them."""

import json
import re
import tomllib

import pytest
from packaging.requirements import Requirement

from llmserve.repository.releases import RELEASES
from tests.deploy.containers import DEPLOY, ROOT, Container, synthetic_repository
from tests.e2e.harness import llmserve

IMAGES = ["cpu", "frontend", "vllm", "tensorrt-llm"]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def instructions(image, keyword):
    text = (DEPLOY / f"docker/{image}.Dockerfile").read_text().replace("\\\n", "")
    return re.findall(rf"^{keyword} (.*)", text, re.MULTILINE)


def variables(image, keyword):
    return dict(line.partition("=")[::2] for line in instructions(image, keyword))


def launch(image):
    env = variables(image, "ENV")
    env.pop("LLMSERVE_CACHE_DIR", None)  # The Triton that is installed here stands in.
    return json.loads(*instructions(image, "CMD")), env


def health_check(image):
    (check,) = instructions(image, "HEALTHCHECK")
    port, path = re.search(r"http://127\.0\.0\.1:(\d+)([/\w]+)", check).groups()
    assert instructions(image, "EXPOSE") == [port]
    return int(port), path


@pytest.mark.parametrize("image", IMAGES)
def test_it_runs_as_the_user_that_it_creates(image):
    (uid,) = re.findall(r"useradd --uid (\d+)", "\n".join(instructions(image, "RUN")))
    assert int(uid) > 0
    assert instructions(image, "USER")[-1] == f"{uid}:{uid}"


@pytest.mark.parametrize("image", IMAGES)
def test_it_installs_extras_that_exist_from_files_that_are_sent(image):
    (extras,) = re.findall(r"/src\[(.*?)\]", "\n".join(instructions(image, "RUN")))
    assert set(extras.split(",")) <= PROJECT["optional-dependencies"].keys()
    sent = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert set(sent) == {"pyproject.toml", PROJECT["readme"], "llmserve"}


def test_the_torch_that_is_installed_first_is_the_one_that_the_extra_wants():
    (torch,) = re.findall(r'"(torch[<>=].*?)"', "\n".join(instructions("cpu", "RUN")))
    assert torch in PROJECT["optional-dependencies"]["cpu"]


@pytest.mark.parametrize("image", ["vllm", "tensorrt-llm"])
def test_doctor_accepts_the_pinned_pair(image):
    pins, engine = variables(image, "ARG"), image.replace("-", "_")
    release, name = pins["TRITON_RELEASE"], f"{engine.upper()}_VERSION"
    assert getattr(RELEASES[release], engine) == pins[name]
    report = llmserve("doctor", "--triton-release", release, f"--{image}-version", pins[name])
    assert "warning" not in report
    (sought,) = re.findall(r'grep -qF "(.*)"', "\n".join(instructions(image, "RUN")))
    assert sought.replace(f"${{{name}}}", pins[name]) in report


@pytest.mark.parametrize("image", ["vllm", "tensorrt-llm"])
def test_it_keeps_nvidias_entry_point_and_needs_no_python3_venv(image):
    entry_point = json.loads(*instructions(image, "ENTRYPOINT"))
    assert entry_point == ["/opt/nvidia/nvidia_entrypoint.sh", "/opt/llmserve/bin/llmserve"]
    commands = "\n".join(instructions(image, "RUN"))
    assert "venv --without-pip /opt/llmserve" in commands
    assert "/opt/llmserve/bin/pip" not in commands


def test_the_pinned_vllm_is_one_that_the_engine_supports():
    (supported,) = PROJECT["optional-dependencies"]["vllm"]
    assert variables("vllm", "ARG")["VLLM_VERSION"] in Requirement(supported).specifier


def distinct(*images):
    """Returns one image for each distinct command, as starting one twice would show no more."""
    return list({repr((launch(image), health_check(image))): image for image in images}.values())


@pytest.mark.parametrize("image", distinct("cpu", "vllm", "tensorrt-llm"))
def test_its_command_serves_a_repository(image, tmp_path):
    arguments, env = launch(image)
    if python := env.get("LLMSERVE_ENGINE_PYTHON"):  # The image's own, which has the engine.
        env["LLMSERVE_ENGINE_PYTHON"] = str(ROOT / ".venv/bin" / python)
    with Container(arguments, {"/models": synthetic_repository(tmp_path)}, env) as server:
        server.wait_for(*health_check(image))
        assert server.generate().status_code == 200


def test_the_frontends_command_serves_a_replica(tmp_path):
    arguments, env = launch("frontend")
    command = ["triton", "--model-repository", "/models", "--host", "0.0.0.0"]
    with (
        Container(command, {"/models": synthetic_repository(tmp_path)}) as replica,
        Container(arguments, {"triton:8001": replica.address(8001)}, env) as frontend,
    ):
        frontend.wait_for(*health_check("frontend"))
        assert frontend.generate().status_code == 200

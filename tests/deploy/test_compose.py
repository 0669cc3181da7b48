"""Checks the Compose file as Compose itself reads it."""

import json
from pathlib import Path

import pytest
import yaml

from tests.deploy.containers import DEPLOY, Container, tool
from tests.e2e.harness import KEY, MODEL


@pytest.fixture(scope="module")
def services():
    arguments = ("--file", DEPLOY / "compose.yaml", "config", "--format", "json")
    return json.loads(tool("docker-compose", *arguments, env={"MODEL": ""}))["services"]


def secrets_of(service):
    return [str(Path("/run/secrets", secret["target"])) for secret in service["secrets"]]


def test_ports_are_published_on_loopback_only(services):
    published = [port for service in services.values() for port in service["ports"]]
    assert [port["host_ip"] for port in published] == ["127.0.0.1"] * 3


def test_what_is_built_and_mounted_exists(services):
    build = services["llmserve"]["build"]
    assert Path(build["context"], build["dockerfile"]).is_file()
    volumes = [volume for service in services.values() for volume in service["volumes"]]
    folders = [Path(volume["source"]) for volume in volumes if volume["type"] == "bind"]
    assert [folder.is_dir() for folder in folders] == [True] * 3


def test_prometheus_is_given_the_key_and_the_address_that_it_expects(services):
    jobs = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())["scrape_configs"]
    (job,) = (job for job in jobs if "authorization" in job)
    assert job["authorization"]["credentials_file"] in secrets_of(services["prometheus"])
    assert services["prometheus"]["secrets"] == services["llmserve"]["secrets"]
    (port,) = services["llmserve"]["ports"]
    assert job["static_configs"][0]["targets"] == [f"llmserve:{port['target']}"]


def test_the_drain_ends_before_the_kill(services):
    service = services["llmserve"]
    (drain,) = (word for word in service["command"] if word.startswith("--drain-seconds="))
    assert int(service["stop_grace_period"].removesuffix("s")) > int(drain.partition("=")[2])


def test_its_command_serves_whoever_has_the_key(services, tmp_path):
    service = services["llmserve"]
    (secret,), (published,) = secrets_of(service), service["ports"]
    (tmp_path / "key").write_text(KEY)
    places, port = {secret: tmp_path / "key"}, published["target"]
    with Container(service["command"], places, {"LLMSERVE_ENGINE": "synthetic"}) as server:
        server.wait_for(port, "/health/ready")
        assert server.generate(model=MODEL).status_code == 401
        assert server.generate(KEY, MODEL).status_code == 200
        assert "vllm:num_requests_waiting" in server.get(port, "/metrics", KEY).text

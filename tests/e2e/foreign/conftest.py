"""Runs stand-ins for other people's backends, on a real Triton that llmserve did not start."""

import contextlib
import json
import subprocess
from pathlib import Path

import grpc
import numpy as np
import pytest
import yaml
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.e2e.harness import Server, clean_environment, eventually, free_port
from tests.standins import layout

SECRET = "open sesame"


class Journal:
    """Reads what the stand-ins have recorded since this object was created."""

    def __init__(self, environment):
        self._path = Path(environment["STANDIN_JOURNAL"])
        self._path.touch()
        self._start = self._path.stat().st_size

    def having(self, key):
        entries = map(json.loads, self._path.read_bytes()[self._start :].splitlines())
        return [entry for entry in entries if key in entry]

    @property
    def last(self):
        return self.having("prompt")[-1]


class RunningTriton:
    """Runs Triton on loopback, behind TLS and a restricted-API header."""

    def __init__(self, root, environment):
        self.repository, self.certificate = root / "models", root / "certificate.pem"
        self.url, self.metrics_port = f"localhost:{free_port()}", free_port()
        self._root, self._environment = root, environment
        self.repository.mkdir()
        request = "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=localhost"
        files = ["-keyout", root / "key.pem", "-out", self.certificate]
        subprocess.run(["openssl", *request.split(), *files], check=True, capture_output=True)

    @property
    def flags(self):
        header = f"Token={SECRET}"
        return "--triton-url", self.url, "--triton-ca", self.certificate, "--triton-header", header

    def start(self):
        flags = {
            "model-repository": self.repository,
            "model-control-mode": "explicit",
            "load-model": "*",
            "backend-directory": Path(self._environment["STANDIN_JOURNAL"]).with_name("backends"),
            "allow-http": "false",
            "grpc-address": "127.0.0.1",
            "grpc-port": self.url.partition(":")[2],
            "metrics-address": "127.0.0.1",
            "metrics-port": self.metrics_port,
            "grpc-use-ssl": "true",
            "grpc-server-cert": self.certificate,
            "grpc-server-key": self._root / "key.pem",
            "grpc-restricted-protocol": f"inference,model-config,model-repository:token={SECRET}",
            "exit-timeout-secs": 1,
        }
        log = self._root / "log"
        with log.open("w") as output:
            self._process = subprocess.Popen(
                ["tritonserver", *(f"--{name}={value}" for name, value in flags.items())],
                env=clean_environment() | self._environment,
                stdout=output,
                stderr=output,
            )
        eventually(lambda: "Started Metrics" in log.read_text() or self._process.poll(), 120)
        assert self._process.poll() is None, log.read_text()

    def stop(self):
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._process.kill()
        self._process.wait()

    def control(self, verb, model):
        credentials = grpc.ssl_channel_credentials(self.certificate.read_bytes())
        with grpc.secure_channel(self.url, credentials, [("grpc.enable_http_proxy", 0)]) as channel:
            call = getattr(
                service_pb2_grpc.GRPCInferenceServiceStub(channel), f"RepositoryModel{verb}"
            )
            request = getattr(service_pb2, f"RepositoryModel{verb}Request")(model_name=model)
            call(request, metadata=[("triton-grpc-protocol-token", SECRET)])


def write_adapter(folder, value):
    folder.mkdir()
    np.save(folder / "model.lora_weights.npy", np.full((1, 2, 4), value, np.float16))
    np.save(folder / "model.lora_config.npy", np.array([[[1, 0, 8, 0], [1, 1, 8, 0]]], np.int32))
    return str(folder)


@pytest.fixture(scope="package")
def image(tmp_path_factory):
    """Returns the environment variables under which `tritonserver` has the stand-in backends."""
    return layout.write_triton(tmp_path_factory.mktemp("image"))


@pytest.fixture(scope="package")
def tokenizer(tmp_path_factory):
    return layout.write_tokenizer(tmp_path_factory.mktemp("toy") / "tokenizer")


@pytest.fixture
def journal(image):
    return Journal(image)


@pytest.fixture(scope="package")
def triton(image, tmp_path_factory):
    triton = RunningTriton(tmp_path_factory.mktemp("triton"), image)
    models = triton.repository
    layout.write_vllm(models / "vllm_24.12", "24.12")
    layout.write_vllm(models / "vllm_25.09", "25.09")
    layout.write_vllm(models / "vllm")
    (models / "vllm/1/multi_lora.json").write_text('{"poet": "unread"}')
    layout.write_vllm(models / "vllm_guidance", structured_outputs_config={"backend": "guidance"})
    layout.write_vllm(models / "vllm_embedder", runner="pooling")
    layout.write_vllm(models / "vllm_tekken", tokenizer_mode="mistral")
    layout.write_core(models / "tensorrt_llm")
    layout.write_core(models / "core_0.19", guided=False, old=True)
    layout.write_pipelines(models)
    layout.write_llm_api(models / "llm_api")
    layout.write_llm_api(models / "llm_api_26.07", "1.2.1")
    layout.write_custom(models / "custom")
    layout.write_custom(models / "demanding", "!speaker:STRING")
    triton.start()
    yield triton
    triton.stop()


@pytest.fixture(scope="package")
def server(triton, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("settings")
    (folder / "mistral.jinja").write_text(layout.TEMPLATE + "{# [TOOL_CALLS] #}")
    mistral = {"chat_template": "mistral.jinja", "tool_call_parser": "mistral"}
    as_text = {"use_text_input": True}
    adapters = {name: write_adapter(folder / name, n) for n, name in enumerate(["legal", "pirate"])}
    profiles = {
        "vllm": {"aliases": "gpt-4o", "adapters": ["poet", "missing"]},
        "vllm_24.12": mistral,
        "vllm_25.09": {"allow_control_text": True, "grammar_backend": "guidance"},
        "vllm_guidance": {"grammar_backend": "guidance"},
        "tensorrt_llm": {"context_length": 2048},
        "core_0.19": {"context_length": 2048, "adapters": adapters},
        "direct_ensemble": as_text,
        "tensorrt_llm_bls": as_text,
        "chunked_bls": as_text,
        "llm_api": {"adapters": {"bard": "/on/the/server"}},
        "llm_api_26.07": mistral,
    }
    (folder / "settings.yaml").write_text(yaml.safe_dump({"profiles": profiles}))
    flags = ("--config", folder / "settings.yaml", "--tokenizer", tokenizer)
    metrics = ("--triton-metrics-url", f"127.0.0.1:{triton.metrics_port}")
    with Server(*triton.flags, *flags, *metrics) as server:
        yield server

"""What `serve` and `triton` can be told, and which settings go together."""

import contextlib
import importlib
import ipaddress
import logging
import re
import shutil
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FilePath,
    JsonValue,
    field_validator,
    model_validator,
)

from llmserve.errors import UsageError
from llmserve.repository.errors import RepositoryError
from llmserve.repository.profile import Names, Profile, ReasoningParser, ToolCallParser
from llmserve.repository.source import refuse_cloud
from llmserve.triton.launch import Ports

log = logging.getLogger("llmserve")

_Port = Annotated[int, Field(ge=0, le=65535)]
_FixedPort = Annotated[int, Field(ge=1, le=65535)]
_Positive = Annotated[int, Field(gt=0)]
_Seconds = Annotated[float, Field(ge=1, le=86_400)]
_Text = Annotated[str, Field(min_length=1)]
_Api = Literal["inference", "model-repository", "metrics", "health"]

_ONLY_FOR_MODELS = ("engine_args", "served_model_name", "max_batch_size")
_ONLY_FOR_OWN_TRITON = (
    *("engine", "engine_python", "gpu", "in_process", "expose_triton"),
    *("enable_kserve_frontends", "tritonserver_log_verbose_level"),
)
_ONLY_FOR_REMOTE_TRITON = (
    *("triton_metrics_url", "triton_header", "routing"),
    *("triton_tls", "triton_ca", "triton_client_cert", "triton_client_key"),
)


def _not_in_the_cloud(given: Any) -> Any:
    try:
        refuse_cloud(str(given))
    except RepositoryError as error:
        raise ValueError(str(error)) from error
    return given


def _grpc_address(given: str) -> str:
    address = given.removeprefix("grpc://").removesuffix("/")
    if not re.fullmatch(r"unix:.+|(\[[0-9a-fA-F:.]+\]|[\w.-]+):[0-9]{1,5}", address):
        raise ValueError("expected the HOST:PORT of Triton's gRPC, such as 127.0.0.1:8001")
    return address


def http_url(given: str) -> str:
    url = given if "://" in given else f"http://{given}"
    if not (parts := re.fullmatch(r"(https?://[^/\s]+)(/\S*)?", url)):
        raise ValueError("expected a URL, such as http://127.0.0.1:8002/metrics")
    return parts[1] + ("/metrics" if parts[2] in (None, "/") else parts[2])


def _origin(given: str) -> str:
    if not re.fullmatch(r"\*|[a-z-]+://[^/\s]+/?", given):
        raise ValueError("expected an origin, such as https://app.example.com, or *")
    return given.removesuffix("/")


_HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+$")]
_HeaderValue = Annotated[str, Field(pattern=r"^[!-~]([ -~]*[!-~])?$")]
_Apis = Annotated[list[_Api], BeforeValidator(lambda v: v.split(",") if isinstance(v, str) else v)]


class TritonSettings(BaseModel):
    """For a Triton of our own."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    model_repository: Annotated[Path, BeforeValidator(_not_in_the_cloud)] | None = None
    model_control_mode: Literal["none", "explicit"] = "none"
    load_model: Names = []
    engine: Literal["auto", "vllm", "transformers", "synthetic"] = "auto"
    engine_python: Path | None = None
    gpu: bool | None = None
    host: _Text = "127.0.0.1"
    expose_triton: bool = False
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    tritonserver_log_verbose_level: Annotated[int, Field(ge=0)] = 0
    engine_timeout: _Seconds = 300
    drain_seconds: Annotated[float, Field(ge=0, le=86_400)] = 30

    @property
    def default_parameters(self) -> dict[str, str]:
        """For the models on our backend whose config.pbtxt does not set them."""
        given = self.model_fields_set & {"engine", "engine_python"}
        return {name: str(getattr(self, name)) for name in given}

    @field_validator("engine_python")
    @classmethod
    def _find_interpreter(cls, given: Path | None) -> Path | None:
        return given and interpreter_at(given)

    @model_validator(mode="after")
    def _loading_is_explicit(self) -> Self:
        if self.load_model and self.model_control_mode != "explicit":
            raise ValueError("--load-model needs --model-control-mode explicit")
        if "*" in self.load_model and len(self.load_model) > 1:
            raise ValueError("--load-model '*' loads every model, so give no other")
        return self


class ReplicaSettings(TritonSettings):
    grpc_port: _FixedPort = 8001
    metrics_port: _Port = 8002

    def ports(self, address: str, *, is_bundled: bool) -> Ports:
        if is_bundled and not (is_loopback(address) or self.expose_triton):
            raise UsageError(
                "the bundled Triton is an old build, and its gRPC takes no keys:"
                f" add --expose-triton to let it listen on {address}"
            )
        return Ports(address, self.grpc_port)

    @model_validator(mode="after")
    def _has_models(self) -> Self:
        if not self.model_repository:
            raise ValueError("give --model-repository")
        return self


class Settings(TritonSettings):
    models: Names = []
    engine_args: dict[str, JsonValue] = {}
    served_model_name: Names = []
    max_batch_size: _Positive | None = None

    in_process: bool = False
    enable_kserve_frontends: bool = False
    kserve_http_port: _FixedPort = 8000
    kserve_grpc_port: _FixedPort = 8001

    triton_url: Annotated[Names, AfterValidator(lambda urls: list(map(_grpc_address, urls)))] = []
    triton_metrics_url: Annotated[Names, AfterValidator(lambda u: list(map(http_url, u)))] = []
    routing: Literal["prefix", "round-robin"] = "prefix"
    triton_header: dict[_HeaderName, _HeaderValue] = Field({}, repr=False)
    triton_tls: bool = False
    triton_ca: FilePath | None = None
    triton_client_cert: FilePath | None = None
    triton_client_key: FilePath | None = None

    profiles: dict[str, Profile] = {}
    tokenizer: _Text | None = None
    chat_template: FilePath | None = None
    context_length: _Positive | None = None
    tool_call_parser: ToolCallParser = "auto"
    reasoning_parser: ReasoningParser = "auto"
    schema_in_prompt: bool = True
    default_max_tokens: _Positive | None = None
    max_tool_call_parse_bytes: _Positive | None = None
    lora_separator: str | None = None
    backend: Literal["vllm", "tensorrtllm"] | None = None

    port: _Port = 9000
    workers: Annotated[int, Field(ge=1, le=256)] = 1
    tls_cert: FilePath | None = None
    tls_key: FilePath | None = None
    cors_origin: Annotated[Names, AfterValidator(lambda given: list(map(_origin, given)))] = []
    api_key: Names = Field([], repr=False)
    api_key_file: FilePath | None = None
    admin_key: Names = Field([], repr=False)
    admin_key_file: FilePath | None = None
    key_requests_per_minute: _Positive | None = None
    key_tokens_per_minute: _Positive | None = None
    key_concurrency: _Positive | None = None
    max_concurrent_requests: _Positive = 1024
    max_queued_requests: Annotated[int, Field(ge=0)] | None = None
    client_timeout: _Seconds = 60
    required_model: Names = []
    log_requests: bool = True
    log_prompts: bool = False
    otlp_endpoint: Annotated[str, Field(pattern=r"^https?://\S+$")] | None = None
    public_metrics: bool = False
    openai_restricted_api: list[tuple[_Apis, _HeaderName, _HeaderValue]] = Field([], repr=False)
    ignore_unknown_fields: bool = False
    http_max_input_size: _Positive = 64 * 2**20
    uvicorn_log_level: Literal["trace", "debug", "info", "warning", "error", "critical"] | None = (
        None
    )

    def kserve_ports(self, address: str, *, is_bundled: bool) -> Ports | None:
        if not self.enable_kserve_frontends:
            return None
        is_guarded = self.api_key or self.api_key_file or self.openai_restricted_api or is_bundled
        if is_guarded and not (self.expose_triton or is_loopback(address)):
            address = "127.0.0.1"
            log.warning("Triton's ports take no keys, so stay on loopback: see --expose-triton")
        return Ports(address, self.kserve_grpc_port, self.kserve_http_port)

    @model_validator(mode="after")
    def _one_source_of_models(self) -> Self:
        if bool(self.models) == bool(self.model_repository or self.triton_url):
            raise ValueError(
                "give either a MODEL, such as a Hugging Face id, --model-repository or --triton-url"
            )
        if not self.models:
            self._refuse(_ONLY_FOR_MODELS, "only to MODELs: in a repository, model.json says this")
        if self.triton_url:
            self._refuse(_ONLY_FOR_OWN_TRITON, "only to a Triton that llmserve starts")
        else:
            self._refuse(_ONLY_FOR_REMOTE_TRITON, "only with --triton-url")
        if len(self.triton_metrics_url) not in (0, len(self.triton_url)):
            raise ValueError("give --triton-metrics-url once for each --triton-url, in order")
        return self

    @model_validator(mode="after")
    def _are_consistent(self) -> Self:
        if self.served_model_name and len(self.served_model_name) != len(self.models):
            raise ValueError("give --served-model-name once for each MODEL")
        if "model" in self.engine_args:
            raise ValueError("give the model as MODEL, not as an engine argument")
        if bool(self.triton_client_cert) != bool(self.triton_client_key):
            raise ValueError("give --triton-client-cert and --triton-client-key together")
        if self.otlp_endpoint and not _has_exporter():
            raise ValueError('--otlp-endpoint needs the otel extra: pip install ".[otel]"')
        if self.tls_key and not self.tls_cert:
            raise ValueError("--tls-key needs --tls-cert")
        if self.in_process and self.workers > 1:
            raise ValueError("an embedded Triton is in one process: drop --in-process or --workers")
        restricted = Counter(api for apis, _, _ in self.openai_restricted_api for api in apis)
        for api in (api for api, count in restricted.items() if count > 1):
            raise ValueError(f"--openai-restricted-api names '{api}' more than once")
        return self

    def _refuse(self, names: tuple[str, ...], applies: str) -> None:
        for name in sorted(self.model_fields_set.intersection(names)):
            raise ValueError(f"'{name}' applies {applies}")


def _has_exporter() -> bool:
    with contextlib.suppress(ImportError):
        return bool(importlib.import_module("opentelemetry.exporter.otlp.proto.http"))
    return False


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def interpreter_at(given: Path) -> Path:
    if not (found := shutil.which(given.expanduser())):
        raise ValueError(f"{given} is not an executable")
    return Path(found).absolute()  # Not resolved: that would leave a virtual environment.

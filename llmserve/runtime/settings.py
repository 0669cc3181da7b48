"""Declares the settings of `serve` and `triton`, and the rules for which of them go together.

To add a setting, declare its field here and run scripts/settings_reference.py.
"""

import contextlib
import importlib
import ipaddress
import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    FilePath,
    JsonValue,
    Tag,
    model_validator,
)

from llmserve.errors import RepositoryError, UsageError
from llmserve.logs import log
from llmserve.repository.parser_names import ReasoningParser, ToolCallParser
from llmserve.repository.profile import Names, Profile
from llmserve.runtime.declaration import Section, Setting, settings_of
from llmserve.runtime.model_settings import Adapters, EngineName, Interpreter, ModelSettings, Text
from llmserve.triton.launch import LOAD_SECONDS, Ports


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def json_or_text(given: Any) -> Any:
    """Returns what a string holds as JSON, or else the value unchanged."""
    try:
        return json.loads(given) if isinstance(given, str) else given
    except ValueError:
        return given


def metrics_url(given: str) -> str:
    """Returns the URL with its scheme and path, which default to http and /metrics."""
    url = given if "://" in given else f"http://{given}"
    if not (parts := re.fullmatch(r"(https?://[^/\s]+)(/\S*)?", url)):
        raise ValueError("expected a URL, such as http://127.0.0.1:8002/metrics")
    return parts[1] + ("/metrics" if parts[2] in (None, "/") else parts[2])


def _local_path(given: Any) -> Any:
    from llmserve.repository.source import refuse_cloud  # It is too slow to import for --help.

    try:
        refuse_cloud(str(given))
    except RepositoryError as error:
        raise ValueError(str(error)) from error
    return given


def _state_url(given: str) -> str:
    from llmserve.state.urls import checked_url  # It is too slow to import for --help.

    return checked_url(given)


def _grpc_address(given: str) -> str:
    address = given.removeprefix("grpc://").removesuffix("/")
    if not re.fullmatch(r"unix:.+|(\[[0-9a-fA-F:.]+\]|[\w.-]+):[0-9]{1,5}", address):
        raise ValueError("expected the HOST:PORT of Triton's gRPC, such as 127.0.0.1:8001")
    return address


def _origin(given: str) -> str:
    if not re.fullmatch(r"\*|[a-z-]+://[^/\s]+/?", given):
        raise ValueError("expected an origin, such as https://app.example.com, or *")
    return given.removesuffix("/")


def _media_host(given: str) -> str:
    if not re.fullmatch(r"([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?", host := given.lower()):
        raise ValueError("expected a host's exact name, such as images.example.com or store:9000")
    return host


_Port = Annotated[int, Field(ge=0, le=65535)]
_FixedPort = Annotated[int, Field(ge=1, le=65535)]
_Count = Annotated[int, Field(ge=0)]
_Positive = Annotated[int, Field(gt=0)]
_Timeout = Annotated[float, Field(ge=1, le=86_400)]
_Url = Annotated[str, Field(pattern=r"^https?://\S+$")]
_Repository = Annotated[Path, BeforeValidator(_local_path)]
_GrpcAddresses = Annotated[Names, AfterValidator(lambda urls: list(map(_grpc_address, urls)))]
_MetricsUrls = Annotated[Names, AfterValidator(lambda urls: list(map(metrics_url, urls)))]
_Origins = Annotated[Names, AfterValidator(lambda origins: list(map(_origin, origins)))]
_MediaHosts = Annotated[Names, AfterValidator(lambda hosts: list(map(_media_host, hosts)))]
_StateUrl = Annotated[str, AfterValidator(_state_url)]
_Keys = Annotated[Names, Field(repr=False)]
_Secret = Annotated[str, Field(pattern=r"\S")]
_Profiles = Annotated[dict[str, Profile], BeforeValidator(json_or_text)]
_HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+$")]
_HeaderValue = Annotated[str, Field(pattern=r"^[!-~]([ -~]*[!-~])?$")]
_Headers = Annotated[dict[_HeaderName, _HeaderValue], Field(repr=False)]
_Api = Literal["inference", "model-repository", "metrics", "health"]
_Apis = Annotated[list[_Api], BeforeValidator(lambda v: v.split(",") if isinstance(v, str) else v)]
_Restriction = Annotated[tuple[_Apis, _HeaderName, _HeaderValue], BeforeValidator(json_or_text)]
_Restrictions = Annotated[list[_Restriction], BeforeValidator(json_or_text), Field(repr=False)]
_Model = Annotated[
    Annotated[Text, Tag("name")] | Annotated[ModelSettings, Tag("own")],
    Discriminator(lambda given: "own" if isinstance(given, dict | ModelSettings) else "name"),
]
_Models = Annotated[
    list[_Model], BeforeValidator(lambda v: v if isinstance(v, list | tuple) else [v])
]
_RootPath = Annotated[
    str, Field(pattern=r"^(/[\w.~-]+)*/?$"), AfterValidator(lambda p: p.rstrip("/"))
]
_LogLevel = Literal["debug", "info", "warning", "error"]
_UvicornLogLevel = Literal["trace", _LogLevel, "critical"]


class TritonSettings(BaseModel):
    """Holds the settings that `serve` and `triton` share."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    model_repository: Annotated[_Repository | None, Setting(Section.MODELS)] = None
    """Serve the models in this Triton model repository. For `serve --triton-url`, it is that
    Triton's repository or a copy, from which llmserve reads tokenizer names and rollouts."""
    model_control_mode: Annotated[Literal["none", "explicit"], Setting(Section.MODELS)] = "none"
    """In explicit mode, only the models named by --load-model are loaded at the start."""
    load_model: Annotated[Names, Setting(Section.MODELS)] = []
    """In explicit mode, load this model at the start. * loads them all."""

    engine: Annotated[EngineName, Setting(Section.LOCAL)] = "auto"
    """Run a model on this engine, unless its config.pbtxt names one."""
    engine_python: Annotated[
        Interpreter | None, Setting(Section.LOCAL, "PATH", is_command=True)
    ] = None
    """Run the engine with this Python interpreter, in place of llmserve's own."""
    gpu: Annotated[bool | None, Setting(Section.LOCAL, negative="--no-gpu")] = None
    """Fail unless a GPU is visible. --no-gpu hides every GPU."""
    expose_triton: Annotated[bool, Setting(Section.LOCAL)] = False
    """Let Triton's own ports, which check no client's API key, listen beyond loopback."""
    tritonserver_log_verbose_level: Annotated[_Count, Setting(Section.LOCAL)] = 0
    """Above 0, show Triton's log at this verbosity."""

    host: Annotated[Text, Setting(Section.NETWORK, "ADDRESS")] = "127.0.0.1"
    """Listen on this address."""
    triton_api_key: Annotated[
        _Secret | None, Field(repr=False), Setting(Section.ACCESS, "KEY", refuses_empty=True)
    ] = None
    """`triton` requires this key on its gRPC port, and `serve --triton-url` sends it."""
    engine_timeout: Annotated[_Timeout, Setting(Section.LIMITS)] = 300
    """Fail an engine's requests if it has work but no output for this long."""
    load_timeout: Annotated[float, Field(ge=1, le=604_800), Setting(Section.LIMITS)] = LOAD_SECONDS
    """Fail a model's load, which includes its download, if it takes longer than this."""
    drain_seconds: Annotated[float, Field(ge=0, le=86_400), Setting(Section.LIMITS)] = 30
    """After SIGTERM, give running requests this long to finish."""
    log_level: Annotated[
        _LogLevel, BeforeValidator(lambda level: str(level).lower()), Setting(Section.LOGS, "LEVEL")
    ] = "info"
    """Log at this level. debug adds Triton's log and vLLM's."""

    @property
    def default_parameters(self) -> dict[str, str]:
        """The parameters for models on llmserve's backend whose config.pbtxt does not set them."""
        given = self.model_fields_set & {"engine", "engine_python"}
        return {name: str(getattr(self, name)) for name in given}

    @model_validator(mode="after")
    def _check_load_model(self) -> Self:
        if self.load_model and self.model_control_mode != "explicit":
            raise ValueError("--load-model needs --model-control-mode explicit")
        if "*" in self.load_model and len(self.load_model) > 1:
            raise ValueError("--load-model '*' loads every model, so give no other")
        return self


class ReplicaSettings(TritonSettings):
    """Holds the settings of `llmserve triton`."""

    grpc_port: Annotated[_FixedPort, Setting(Section.NETWORK, "PORT")] = 8001
    """Serve Triton's gRPC, which frontends connect to, on this port."""
    metrics_port: Annotated[_Port, Setting(Section.NETWORK, "PORT")] = 8002
    """Serve /metrics and /health on this port."""
    grpc_tls_cert: Annotated[FilePath | None, Setting(Section.NETWORK, refuses_empty=True)] = None
    """Serve gRPC over TLS with this certificate chain, in PEM."""
    grpc_tls_key: Annotated[FilePath | None, Setting(Section.NETWORK)] = None
    """This file holds the private key of --grpc-tls-cert, unless that file does."""
    grpc_client_ca: Annotated[FilePath | None, Setting(Section.ACCESS, refuses_empty=True)] = None
    """Require of each gRPC client a certificate from this authority, for mutual TLS."""

    def ports(self, address: str, *, is_bundled: bool) -> Ports:
        if is_bundled and not (is_loopback(address) or self.expose_triton):
            raise UsageError(
                "the bundled Triton is an old build, which lacks later security fixes:"
                f" add --expose-triton to let it listen on {address}"
            )
        return Ports(address, self.grpc_port)

    @model_validator(mode="after")
    def _check_repository(self) -> Self:
        if not self.model_repository:
            raise ValueError("give --model-repository")
        if (self.grpc_tls_key or self.grpc_client_ca) and not self.grpc_tls_cert:
            raise ValueError("--grpc-tls-key and --grpc-client-ca need --grpc-tls-cert")
        return self


class Settings(TritonSettings):
    """Holds the settings of `llmserve serve`."""

    models: Annotated[_Models, Setting(Section.MODELS, flag="MODEL")] = []
    """Serve these models, each of which is a Hugging Face id or a folder. In the file, each may
    have settings of its own."""
    triton_url: Annotated[_GrpcAddresses, Setting(Section.MODELS, "HOST:PORT")] = []
    """Serve the models of the Triton that is running at this gRPC address. Several form a pool."""
    required_model: Annotated[Names, Setting(Section.MODELS)] = []
    """Fail /health/ready unless this model can serve."""
    backend: Annotated[Literal["vllm", "tensorrtllm"] | None, Setting(Section.MODELS)] = None
    """This has no effect. It is accepted because Triton's own OpenAI frontend takes it."""

    served_model_name: Annotated[Names, Setting(Section.MODEL)] = []
    """Clients call the model by this name. Give one for each MODEL, in order, or several for a
    single MODEL."""
    engine_args: Annotated[
        dict[str, JsonValue], Setting(Section.MODEL, "KEY=VALUE", "--engine-arg", pairs="json")
    ] = {}
    """Set a key of model.json, such as max_model_len. The value is read as JSON if it can be."""
    lora_modules: Annotated[Adapters, Setting(Section.MODEL, "NAME=PATH")] = {}
    """Serve this LoRA adapter, a Hugging Face id or a folder, as a model called NAME."""
    hf_token: Annotated[Text | None, Field(repr=False), Setting(Section.MODEL, "TOKEN")] = None
    """Download with this Hugging Face token, in place of HF_TOKEN."""
    headless: Annotated[bool, Setting(Section.MODEL)] = False
    """Run one more node of a vLLM model that spans machines, as `llmserve headless` does."""
    max_batch_size: Annotated[_Positive | None, Setting(Section.MODEL)] = None
    """The engine runs at most this many requests at once. It sets max_num_seqs."""

    in_process: Annotated[bool, Setting(Section.LOCAL)] = False
    """Embed Triton in this process, in place of starting it as a child."""
    enable_kserve_frontends: Annotated[bool, Setting(Section.LOCAL)] = False
    """Open Triton's own HTTP and gRPC ports."""

    triton_metrics_url: Annotated[_MetricsUrls, Setting(Section.REMOTE, "URL")] = []
    """Merge these metrics of Triton's into /metrics. Give one for each --triton-url, in order."""
    routing: Annotated[Literal["prefix", "round-robin"], Setting(Section.REMOTE)] = "prefix"
    """Choose replicas this way. prefix prefers the one that has seen the most of the prompt."""
    triton_header: Annotated[_Headers, Setting(Section.REMOTE, "KEY=VALUE", pairs="text")] = {}
    """Send this header to Triton, for its restricted protocols."""
    triton_tls: Annotated[bool, Setting(Section.REMOTE)] = False
    """Connect to Triton over TLS."""
    triton_ca: Annotated[FilePath | None, Setting(Section.REMOTE)] = None
    """Connect over TLS, and trust this certificate authority in place of the system's."""
    triton_client_cert: Annotated[FilePath | None, Setting(Section.REMOTE)] = None
    """Present this certificate to Triton, for mutual TLS."""
    triton_client_key: Annotated[FilePath | None, Setting(Section.REMOTE)] = None
    """This file holds the private key of --triton-client-cert."""

    tokenizer: Annotated[Text | None, Setting(Section.PROMPTS, "ID")] = None
    """Use this tokenizer, a Hugging Face id or a folder, for a single MODEL, or for a repository's
    models that name none."""
    chat_template: Annotated[FilePath | None, Setting(Section.PROMPTS)] = None
    """Use this Jinja chat template in place of each model's own."""
    default_chat_template_kwargs: Annotated[
        dict[str, JsonValue], Setting(Section.PROMPTS, "KEY=VALUE", pairs="json")
    ] = {}
    """Give the chat template this variable, such as enable_thinking, unless a request sets it."""
    context_length: Annotated[_Positive | None, Setting(Section.PROMPTS)] = None
    """Allow at most this many tokens in a prompt and its reply together."""
    default_max_tokens: Annotated[_Positive | None, Setting(Section.PROMPTS)] = None
    """Generate at most this many tokens for a request that sets no limit."""
    tool_call_parser: Annotated[ToolCallParser, Setting(Section.PROMPTS)] = "auto"
    """Read tool calls in this format: auto takes it from the chat template. The other choices are
    hermes, llama3, mistral, generic, and the names of vLLM's parsers."""
    max_tool_call_parse_bytes: Annotated[_Positive | None, Setting(Section.PROMPTS, "BYTES")] = None
    """Cut off a reply that may call tools when it reaches this length."""
    reasoning_parser: Annotated[ReasoningParser, Setting(Section.PROMPTS)] = "auto"
    """Separate reasoning from the answer in this format: auto takes it from the chat template. The
    other choices are think, mistral, none, and the names of vLLM's parsers."""
    schema_in_prompt: Annotated[
        bool, Setting(Section.PROMPTS, negative="--no-schema-in-prompt")
    ] = True
    """Show the model a response format's schema in its prompt."""
    exclude_tools_when_tool_choice_none: Annotated[
        bool, Setting(Section.PROMPTS, negative="--no-exclude-tools-when-tool-choice-none")
    ] = False
    """Leave the tools out of the prompt whenever none may be called, even in a tool loop, where
    that costs the prefix cache."""
    ignore_unknown_fields: Annotated[
        bool, Setting(Section.PROMPTS, negative="--refuse-unknown-fields")
    ] = False
    """Ignore request fields that are not implemented, in place of refusing the request. A field
    that carries the conversation is still refused."""
    lora_separator: Annotated[str | None, Setting(Section.PROMPTS, "TEXT")] = None
    """Name each LoRA adapter as its model's name, this text, and then its own name."""
    profiles: Annotated[_Profiles, Setting(Section.PROMPTS, flag=None)] = {}
    """This maps a model's name to its own tokenizer, chat template, aliases and so on."""

    store_responses: Annotated[bool, Setting(Section.STATE, negative="--no-store-responses")] = True
    """Store each reply of /v1/responses, unless its request sets store to false."""
    state_url: Annotated[_StateUrl | None, Field(repr=False), Setting(Section.STATE, "URL")] = None
    """Store responses in sqlite:FILE, which lasts, or in a valkey:// or redis:// server, which
    frontends can share. Without this, they are gone when the server stops. Frontends that share
    it count each key's limits together."""
    response_ttl: Annotated[float, Field(ge=1, le=10**9), Setting(Section.STATE)] = 30 * 86_400
    """Keep a stored response for this long."""
    state_max_bytes: Annotated[int, Field(ge=2**20), Setting(Section.STATE, "BYTES")] = 2**30
    """Keep at most this much in SQLite. The API key that holds the most loses its oldest first."""

    port: Annotated[_Port, Setting(Section.NETWORK, "PORT", alias="--openai-port")] = 9000
    """Serve the API on this port. 0 picks a free one."""
    root_path: Annotated[_RootPath, Setting(Section.NETWORK, "PATH")] = ""
    """Serve every route under this prefix too, such as /llm, for a reverse proxy."""
    workers: Annotated[int, Field(ge=1, le=256), Setting(Section.NETWORK)] = 1
    """Run this many frontend processes on the port."""
    tls_cert: Annotated[FilePath | None, Setting(Section.NETWORK)] = None
    """Serve HTTPS with this certificate chain, in PEM."""
    tls_key: Annotated[FilePath | None, Setting(Section.NETWORK)] = None
    """This file holds the private key of --tls-cert, unless that file does."""
    kserve_http_port: Annotated[_FixedPort, Setting(Section.NETWORK, "PORT")] = 8000
    """With --enable-kserve-frontends, Triton serves HTTP on this port."""
    kserve_grpc_port: Annotated[_FixedPort, Setting(Section.NETWORK, "PORT")] = 8001
    """With --enable-kserve-frontends, Triton serves gRPC on this port."""

    api_key: Annotated[_Keys, Setting(Section.ACCESS, "KEY", refuses_empty=True)] = []
    """Require an API key of clients, and accept this one."""
    api_key_file: Annotated[FilePath | None, Setting(Section.ACCESS, refuses_empty=True)] = None
    """Read API keys from this file, one to a line."""
    admin_key: Annotated[_Keys, Setting(Section.ACCESS, "KEY", refuses_empty=True)] = []
    """Require an admin key for managing models, and accept this one."""
    admin_key_file: Annotated[FilePath | None, Setting(Section.ACCESS, refuses_empty=True)] = None
    """Read admin keys from this file, one to a line."""
    prefix_cache_scope: Annotated[Literal["server", "name", "key"], Setting(Section.ACCESS)] = (
        "server"
    )
    """Share a model's prefix cache among all clients, among keys of one name, or within one key."""
    public_metrics: Annotated[bool, Setting(Section.ACCESS, negative="--no-public-metrics")] = False
    """Serve /metrics without a key."""
    cors_origin: Annotated[_Origins, Setting(Section.ACCESS, "ORIGIN")] = []
    """Let web pages from this origin call the API. * allows every origin."""
    allowed_media_domains: Annotated[_MediaHosts, Setting(Section.ACCESS, "HOST")] = []
    """Fetch images from this host, or HOST:PORT. Without any, images must be data URLs."""
    openai_restricted_api: Annotated[
        _Restrictions, Setting(Section.ACCESS, "APIS KEY VALUE", refuses_empty=True)
    ] = []
    """Require the header KEY, with this VALUE, for a comma-separated list of these APIs:
    inference, model-repository, metrics and health."""

    key_requests_per_minute: Annotated[_Positive | None, Setting(Section.LIMITS)] = None
    """Allow each API key this many requests a minute."""
    key_tokens_per_minute: Annotated[_Positive | None, Setting(Section.LIMITS)] = None
    """Allow each API key this many tokens a minute."""
    key_concurrency: Annotated[_Positive | None, Setting(Section.LIMITS)] = None
    """Allow each API key this many requests at once."""
    max_concurrent_requests: Annotated[_Positive, Setting(Section.LIMITS)] = 1024
    """Run at most this many sequences at once, and queue the requests that find no room."""
    max_queued_requests: Annotated[_Count | None, Setting(Section.LIMITS)] = None
    """Answer 429 when this many requests are queued. It defaults to --max-concurrent-requests."""
    http_max_input_size: Annotated[_Positive, Setting(Section.LIMITS, "BYTES")] = 64 * 2**20
    """Answer 413 to a request whose body is larger than this."""
    client_timeout: Annotated[_Timeout, Setting(Section.LIMITS)] = 60
    """Drop a client that takes this long to send its request, or to read more of the reply."""

    log_requests: Annotated[bool, Setting(Section.LOGS, negative="--no-log-requests")] = True
    """Log a line of JSON for each request."""
    log_prompts: Annotated[bool, Setting(Section.LOGS)] = False
    """Add the start of each request's body to its line in the log."""
    otlp_endpoint: Annotated[_Url | None, Setting(Section.LOGS, "URL")] = None
    """Send a span for each request to this OTLP/HTTP collector. It needs the otel extra."""
    uvicorn_log_level: Annotated[_UvicornLogLevel | None, Setting(Section.LOGS, "LEVEL")] = None
    """The HTTP server logs at this level, or at warning if none is given."""

    def each_model(self) -> list[ModelSettings]:
        """Returns the MODELs, with the shared settings filled in where they have none."""
        is_single, models = len(self.models) == 1, []
        for at, given in enumerate(self.models):
            own = ModelSettings(model=given) if isinstance(given, str) else given
            names = self.served_model_name if is_single else self.served_model_name[at : at + 1]
            filled = {
                "served_model_name": own.served_model_name or names,
                "engine": own.engine or self.engine,
                "engine_python": own.engine_python or self.engine_python,
                "engine_args": self.engine_args | own.engine_args,
                "lora_modules": self.lora_modules | own.lora_modules,
                "tokenizer": own.tokenizer or (self.tokenizer if is_single else None),
            }
            models.append(own.model_copy(update=filled))
        return models

    def kserve_ports(self, address: str, *, is_bundled: bool) -> Ports | None:
        """Returns Triton's own ports, which stay on loopback if they would bypass a key."""
        if not self.enable_kserve_frontends:
            return None
        has_keys = self.api_key or self.api_key_file or self.openai_restricted_api
        if (has_keys or is_bundled) and not (self.expose_triton or is_loopback(address)):
            address = "127.0.0.1"
            log.warning("Triton's ports take no keys, so stay on loopback: see --expose-triton")
        return Ports(address, self.kserve_grpc_port, self.kserve_http_port)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if bool(self.models) == bool(self.model_repository or self.triton_url):
            raise ValueError(
                "give either a MODEL, such as a Hugging Face id, --model-repository or --triton-url"
            )
        if not self.models:
            self._refuse(Section.MODEL, "only to MODELs: in a repository, model.json says this")
        if self.triton_url:
            self._refuse(Section.LOCAL, "only to a Triton that llmserve starts")
        else:
            self._refuse(Section.REMOTE, "only with --triton-url")
        if self.triton_api_key and not self.triton_url:
            raise ValueError("'triton_api_key' applies only with --triton-url")
        if len(self.triton_metrics_url) not in (0, len(self.triton_url)):
            raise ValueError("give --triton-metrics-url once for each --triton-url, in order")
        if len(self.models) > 1 and len(self.served_model_name) not in (0, len(self.models)):
            raise ValueError("give --served-model-name once for each MODEL")
        if len(self.models) > 1 and (self.lora_modules or self.headless):
            raise ValueError("--lora-modules and --headless need exactly one MODEL")
        if any("model" in model.engine_args for model in self.each_model()):
            raise ValueError("give the model as MODEL, not as an engine argument")
        if bool(self.triton_client_cert) != bool(self.triton_client_key):
            raise ValueError("give --triton-client-cert and --triton-client-key together")
        if self.otlp_endpoint and not _has_otlp_exporter():
            raise ValueError('--otlp-endpoint needs the otel extra: pip install ".[otel]"')
        is_valkey = self.state_url and not self.state_url.startswith("sqlite:")
        if is_valkey and "state_max_bytes" in self.model_fields_set:
            raise ValueError("--state-max-bytes applies only to SQLite: set Valkey's maxmemory")
        if self.tls_key and not self.tls_cert:
            raise ValueError("--tls-key needs --tls-cert")
        if self.in_process and self.workers > 1:
            raise ValueError("an embedded Triton is in one process: drop --in-process or --workers")
        restricted = [api for apis, _, _ in self.openai_restricted_api for api in apis]
        if repeated := [api for api in restricted if restricted.count(api) > 1]:
            raise ValueError(f"--openai-restricted-api names '{repeated[0]}' more than once")
        return self

    def _refuse(self, section: Section, applies: str) -> None:
        settings = settings_of(type(self))
        if given := [name for name in self.model_fields_set if settings[name].section is section]:
            raise ValueError(f"'{min(given)}' applies {applies}")


def _has_otlp_exporter() -> bool:
    with contextlib.suppress(ImportError):
        return bool(importlib.import_module("opentelemetry.exporter.otlp.proto.http"))
    return False


COMMANDS: dict[str, type[TritonSettings]] = {"serve": Settings, "triton": ReplicaSettings}

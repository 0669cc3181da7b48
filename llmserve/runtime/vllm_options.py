"""Translates the options of `vllm serve`, from its command line or its YAML file, into settings.

An option that has the name of one of llmserve's settings needs no translation, and is not here.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any, NamedTuple

from llmserve.doctor.vllm_table import vllm_arguments
from llmserve.errors import UsageError


class _Renamed(NamedTuple):
    kind: str
    setting: str


class _Refused(NamedTuple):
    kind: str
    way_out: str
    no_op_value: Any = None


_RENAMED = {
    "model": _Renamed("text", "models"),
    "api_server_count": _Renamed("number", "workers"),
    "allowed_origins": _Renamed("json", "cors_origin"),
    "shutdown_timeout": _Renamed("number", "drain_seconds"),
    "ssl_certfile": _Renamed("text", "tls_cert"),
    "ssl_keyfile": _Renamed("text", "tls_key"),
}
# llmserve always does what these ask for, works it out by itself, or has nothing that they limit.
_NOT_NEEDED = {
    "chat_template_content_format": "text",
    "disable_access_log_for_endpoints": "text",
    "max_log_len": "number",
    **dict.fromkeys(
        (
            *("disable_log_requests", "disable_uvicorn_access_log", "enable_auto_tool_choice"),
            *("enable_log_requests", "enable_prompt_tokens_details"),
            *("enable_request_id_headers", "enable_tokenizer_info_endpoint"),
            "enable_offline_docs",
        ),
        "switch",
    ),
}
_PROXY = "put a reverse proxy in front of llmserve for that"
_PLUGIN = "llmserve takes the format from the chat template, so remove it"
_REFUSED = {
    "allowed_local_media_path": _Refused("text", "send data URLs, or use --allowed-media-domains"),
    "media_io_kwargs": _Refused("json", "llmserve decodes images itself, so remove it"),
    "reasoning_parser_plugin": _Refused("text", _PLUGIN),
    "tool_parser_plugin": _Refused("text", _PLUGIN),
    "tool_strict_level": _Refused("text", "every call is under a grammar, so remove it"),
    "enable_force_include_usage": _Refused("switch", "have clients set 'stream_options'"),
    "return_tokens_as_token_ids": _Refused("switch", "have clients set 'return_token_ids'"),
    "trust_request_chat_template": _Refused("switch", "give the template as --chat-template"),
    "trust_request_mm_kwargs": _Refused("switch", "give them as --mm-processor-kwargs"),
    "enable_log_outputs": _Refused("switch", "replies are never logged, but see --log-prompts"),
    "enable_server_load_tracking": _Refused("switch", "read the load from /metrics"),
    "disable_fastapi_docs": _Refused("switch", "/docs shows no model or secret, so remove it"),
    "response_role": _Refused("text", "replies have the role 'assistant'", "assistant"),
    "allowed_methods": _Refused("json", "--cors-origin allows every method", ["*"]),
    "allowed_headers": _Refused("json", "--cors-origin allows every header", ["*"]),
    "ssl_cert_reqs": _Refused("number", _PROXY),
    **dict.fromkeys(("allow_credentials", "enable_ssl_refresh"), _Refused("switch", _PROXY)),
    **dict.fromkeys(("middleware", "ssl_ca_certs", "ssl_ciphers", "uds"), _Refused("text", _PROXY)),
    **{
        name: _Refused(kind, "llmserve has nothing like it, so remove it")
        for kind, names in {
            "switch": """
                cohere_is_reasoning_model data_parallel_multi_port_external_lb
                enable_flash_late_interaction enable_log_deltas
                enable_per_request_metrics enable_scale_out grpc log_error_stack tokens_only
            """,
            "text": """
                anthropic_disabled_thinking_effort cohere_format data_parallel_supervisor_port
                dp_supervisor_probe_failure_threshold dp_supervisor_probe_interval_s
                dp_supervisor_probe_timeout_s fingerprint_mode fingerprint_value grpc_port
                h11_max_header_count h11_max_incomplete_event_size log_config_file
                max_tokenize_tokens mm_tensor_refs_config reasoning_effort_map
                sse_keep_alive_interval tool_server
            """,
        }.items()
        for name in names.split()
    },
}
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgt])|(\d+)([KMGT])")


@cache
def option_kinds() -> dict[str, str]:
    """Maps each of vLLM's options to its kind of value, as `doctor/vllm_table.py` names them."""
    engine = {name: known.kind for name, known in vllm_arguments().items() if known.kind != "-"}
    return (
        engine | _NOT_NEEDED | {name: known.kind for name, known in (_RENAMED | _REFUSED).items()}
    )


def engine_options() -> set[str]:
    """Returns the options that concern one model's engine, and not the whole server."""
    return (option_kinds().keys() & vllm_arguments()) - _RENAMED.keys()


def with_translated(
    values: Mapping[str, Any], own: Collection[str], origin_of: Callable[[str], str]
) -> dict[str, Any]:
    """Replaces the values that are not `own` with settings, or raises `UsageError`."""
    settings = {name: value for name, value in values.items() if name in own}
    for name in sorted(values.keys() - own):
        try:
            value = _read(name, values[name])
        except ValueError as error:
            raise UsageError(f"{origin_of(name)}: {error}") from error
        if refused := _REFUSED.get(name):
            if value and value != refused.no_op_value:
                raise UsageError(f"{origin_of(name)} cannot be honoured: {refused.way_out}")
        elif value is not None and name not in _NOT_NEEDED:
            if renamed := _RENAMED.get(name):
                target, key = settings, renamed.setting
            else:
                target = settings["engine_args"] = dict(settings.get("engine_args") or {})
                key = name
            if key in target:
                raise UsageError(f"{origin_of(name)} sets '{key}', which is set there already")
            target[key] = value
    return settings


def read_scalar(text: str) -> Any:
    """Returns JSON's value, or that of a size such as 32k (32,000) or 32K (32,768), or the text."""
    if size := _SIZE.fullmatch(text):
        number, unit, base = (size[1], size[2], 1000) if size[1] else (size[3], size[4], 1024)
        return int(float(number) * base ** ("kmgt".index(unit.lower()) + 1))
    try:
        return json.loads(text)
    except ValueError:
        return text


def _read(name: str, given: Any) -> Any:
    kind = option_kinds()[name]
    if given is None or given in ("", "None"):
        return None
    match kind, given:
        case "number", "auto" if name == "max_model_len":
            return -1
        case "number", str():
            try:
                return value if isinstance(value := read_scalar(given), int) else float(given)
            except ValueError:
                raise ValueError("expected a number") from None
        case "json", str() if given.lstrip().startswith(("{", "[")):
            try:
                return json.loads(given)
            except ValueError as error:
                raise ValueError(f"this is not valid JSON: {error}") from error
        case "list", _:
            return list(map(str, given if isinstance(given, list) else [given]))
        case "numbers", _:  # `device_ids` is written with commas, and may hold UUIDs.
            items = ",".join(map(str, given if isinstance(given, list) else [given])).split(",")
            return [int(item) if item.isdecimal() else item for item in items]
        case "text", int() | float() if not isinstance(given, bool):
            return str(given)
    return given

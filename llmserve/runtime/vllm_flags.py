"""Takes the flags that only `vllm serve` has out of a command line, and reads them as it does."""

import difflib
import re
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llmserve.doctor.vllm_table import vllm_arguments
from llmserve.runtime.vllm_options import option_kinds, read_scalar

_SHORT = {
    "-ac": "attention_config",
    "-asc": "api_server_count",
    "-cc": "compilation_config",
    "-dc": "diffusion_config",
    "-dcp": "decode_context_parallel_size",
    "-dp": "data_parallel_size",
    "-dpa": "data_parallel_address",
    "-dpb": "data_parallel_backend",
    "-dpe": "data_parallel_external_lb",
    "-dph": "data_parallel_hybrid_lb",
    "-dpl": "data_parallel_size_local",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-dpn": "data_parallel_rank",
    "-dpp": "data_parallel_rpc_port",
    "-dpr": "data_parallel_start_rank",
    "-ep": "enable_expert_parallel",
    "-n": "nnodes",
    "-O": "optimization_level",
    "-pcp": "prefill_context_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-q": "quantization",
    "-r": "node_rank",
    "-sc": "speculative_config",
    "-tp": "tensor_parallel_size",
}
# Where llmserve repeats a flag, vLLM lists several values after it.
_ALWAYS_LISTS = ("--allowed-media-domains", "--lora-modules")
_LISTS = (*_ALWAYS_LISTS, "--served-model-name")
_TEMPLATE_VARIABLES = "--default-chat-template-kwargs"


class FlagError(Exception):
    """The command line cannot be read. The message is a whole sentence."""


def split_flags(
    command_line: list[str], own_flags: Mapping[str, int]
) -> tuple[list[str], dict[str, Any]]:
    """Returns the words for llmserve's own parser, and vLLM's options by name.

    `own_flags` maps each of llmserve's flags to the number of values that it takes.
    """
    words, own, options = deque(command_line), list[str](), dict[str, Any]()
    written_flags = [word.partition("=")[0].replace("_", "-") for word in command_line]
    has_model = "--model" in written_flags
    while words and words[0] != "--":
        written, has_value, value = re.sub(r"^-O(?=\d)", "-O=", word := words.popleft()).partition(
            "="
        )
        flag, *keys = written.split(".")
        flag = flag.replace("_", "-")
        if flag in own_flags and not keys:
            count = 0 if has_value else min(own_flags[flag], len(words))
            own += [flag + has_value + value, *(words.popleft() for _ in range(count))]
            # A word after a flag's value is a MODEL to llmserve, and one more value to vLLM.
            if count and (flag in _ALWAYS_LISTS or (has_model and written_flags.count(flag) == 1)):
                own += _more_values(flag, own[-1], words)
        elif flag == _TEMPLATE_VARIABLES and len(keys) == 1 and (has_value or words):
            own += [flag, f"{keys[0]}={value if has_value else words.popleft()}"]
        elif flag.startswith("-") and (found := _find(flag, own_flags)):
            name, is_negated = found
            if has_value:
                words.appendleft(value)
            elif option_kinds()[name] == "switch":
                options[name] = not is_negated
                continue
            _read_value(name, keys, words, options)
        else:
            own.append(word)
            has_model = has_model or not word.startswith("-")
    return [*own, *words], options


def _find(flag: str, own_flags: Mapping[str, int]) -> tuple[str, bool] | None:
    """Returns the option's name, and whether the flag turns it off."""
    kinds = option_kinds()
    name = _SHORT.get(flag) or flag.removeprefix("--").replace("-", "_")
    if name in kinds:
        return name, False
    if kinds.get(name.removeprefix("no_")) == "switch":
        return name.removeprefix("no_"), True
    if old := vllm_arguments().get(name):
        raise FlagError(f"vLLM {old.gone} dropped {flag}, so remove it.")
    flags = dict.fromkeys(own_flags, "") | {f"--{n.replace('_', '-')}": n for n in kinds}
    # A flag may be cut short. vLLM's own log advises --kv-cache-memory, which lacks its `-bytes`.
    longer = [other for other in flags if other.startswith(flag)]
    if len(longer) == 1 and longer[0] not in own_flags:
        return flags[longer[0]], False
    if close := difflib.get_close_matches(flag, list(flags.keys() - {flag}), n=1, cutoff=0.8):
        raise FlagError(f"No such option: {flag}. Did you mean {close[0]}?")
    return None


def _read_value(name: str, keys: list[str], words: deque[str], options: dict[str, Any]) -> None:
    kind, flag = option_kinds()[name], f"--{name.replace('_', '-')}"
    if kind == "switch":
        raise FlagError(f"{flag} takes no value. Use --no-{flag[2:]} to turn it off.")
    if not words or words[0].startswith("--"):
        raise FlagError(f"{flag} needs a value.")
    if not keys:
        if isinstance(options.get(name), dict):
            raise FlagError(f"Give {flag} either whole or key by key.")
        options[name] = (
            [words.popleft(), *_until_flag(words)]
            if kind in ("list", "numbers")
            else words.popleft()
        )
        return
    # This is the form `--speculative-config.method ngram`, where a key with a `+` is a list.
    *path, last = name, *keys
    target = options
    for key in path:
        if not isinstance(target := target.setdefault(key, {}), dict):
            raise FlagError(f"Give {flag} either whole or key by key.")
    if last.endswith("+"):
        earlier = target.get(last[:-1])
        target[last[:-1]] = (earlier if isinstance(earlier, list) else []) + words.popleft().split(
            ","
        )
    else:
        target[last] = read_scalar(words.popleft())


def _more_values(flag: str, first: str, words: deque[str]) -> list[str]:
    """Rewrites a list of values as a repeated flag."""
    if flag in _LISTS:
        return [word for value in _until_flag(words) for word in (flag, value)]
    if flag == "--api-key" and words and not words[0].startswith("-"):
        # Taken for a MODEL, a second key would be sent to Hugging Face, and shown in the error.
        is_hub_id = "/" not in first and re.fullmatch(r"[\w.-]+/[\w.-]+", words[0])
        if not (is_hub_id or Path(words[0]).is_dir()):
            raise FlagError("Repeat --api-key for each key, and put each MODEL before it.")
    return []


def _until_flag(words: deque[str]) -> list[str]:
    values = []
    while words and not words[0].startswith("-"):
        values.append(words.popleft())
    return values

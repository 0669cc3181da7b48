"""Derives the LLM API's `LoraConfig` from a model's adapters, and refuses what it would ignore."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import safe_open

from llmserve.worker.spec import LoadError

_WEIGHTS = "adapter_model.safetensors"
_MODULES = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_dense",
    "gate_proj": "mlp_h_to_4h",
    "up_proj": "mlp_gate",
    "down_proj": "mlp_4h_to_h",
}
_QKV = {"attn_q", "attn_k", "attn_v"}
_TENSOR = re.compile(rf".*\.({'|'.join(_MODULES)})\.lora_[AB]\.weight")


def adapter_folder(source: str) -> Path:
    """Returns the adapter's folder, downloading it first, as the LLM API takes only folders."""
    is_local = Path(source).is_dir()
    return Path(source if is_local else snapshot_download(source, allow_patterns="adapter_*"))


def lora_config(folders: Mapping[str, Path]) -> dict[str, Any]:
    """Returns a config without `lora_dir`, which takes one adapter and its tokenizer too."""
    modules = {module for name, folder in folders.items() for module in _modules(name, folder)}
    return {
        # These three are fused, and an adapter that lacks one gets zeros for it.
        "lora_target_modules": sorted(modules | _QKV if modules & _QKV else modules),
        "max_lora_rank": max(_rank(name, folder) for name, folder in folders.items()),
        "max_loras": len(folders),
        "max_cpu_loras": len(folders),
    }


def _modules(name: str, folder: Path) -> Iterator[str]:
    if not (folder / _WEIGHTS).is_file():
        raise LoadError(f"adapter '{name}' has no {_WEIGHTS}")
    with safe_open(folder / _WEIGHTS, "numpy") as weights:
        tensors = weights.keys()
    for tensor in tensors:
        if not (match := _TENSOR.fullmatch(tensor)):
            raise _unsupported(name, f"the tensor '{tensor}'")
        yield _MODULES[match[1]]


def _rank(name: str, folder: Path) -> int:
    config = json.loads((folder / "adapter_config.json").read_bytes())
    for key in ("rank_pattern", "alpha_pattern"):
        if config.get(key):
            raise _unsupported(name, f"'{key}'")
    return int(config["r"])


def _unsupported(name: str, part: str) -> LoadError:
    return LoadError(
        f"the tensorrt-llm engine cannot apply {part} of adapter '{name}':"
        " merge the adapter into its model"
    )

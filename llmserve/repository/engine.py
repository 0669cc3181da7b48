"""Reads what a built TensorRT-LLM engine's `config.json` says of it."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from llmserve.errors import RepositoryError
from llmserve.repository.reader import StoredModel, read_mapping

# This maps an engine's `speculative_decoding_mode` to the `decoding_mode` that runs it.
_SPECULATION = {4: "medusa", 8: "lookahead", 16: "redrafter", 32: "eagle"}


@dataclass(frozen=True)
class BuiltEngine:
    version: str
    dtype: str
    max_batch_size: int
    max_seq_len: int
    max_beam_width: int
    max_draft_len: int
    world_size: int
    is_paged: bool
    has_paged_context: bool
    """KV cache reuse and chunked context both need this."""
    max_lora_rank: int
    """This is zero if the engine takes no adapters."""
    speculation: str | None

    @staticmethod
    def is_in(folder: Path) -> bool:
        keys = read_mapping(folder / "config.json").keys()
        return "build_config" in keys or "builder_config" in keys

    @classmethod
    def read(cls, folder: Path) -> Self:
        config = read_mapping(path := folder / "config.json")
        if not cls.is_in(folder):
            raise RepositoryError(f"{folder} has no TensorRT-LLM engine's config.json")
        if "version" not in config:
            raise RepositoryError(f"the engine in {folder} is in an obsolete layout: rebuild it")
        try:
            build = config["build_config"]
            plugins = build.get("plugin_config") or {}
            rank = (build.get("lora_config") or {}).get("max_lora_rank", 64)
            return cls(
                version=str(config["version"]),
                dtype=str(config["pretrained_config"].get("dtype", "float16")),
                max_batch_size=int(build["max_batch_size"]),
                max_seq_len=int(build["max_seq_len"]),
                max_beam_width=int(build.get("max_beam_width", 1)),
                max_draft_len=int(build.get("max_draft_len", 0)),
                world_size=int(config["pretrained_config"]["mapping"]["world_size"]),
                is_paged=bool(plugins.get("paged_kv_cache"))
                or "paged" in str(build.get("kv_cache_type")).lower(),
                has_paged_context=bool(plugins.get("use_paged_context_fmha")),
                max_lora_rank=int(rank) if plugins.get("lora_plugin") else 0,
                speculation=_SPECULATION.get(build.get("speculative_decoding_mode")),
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise RepositoryError(f"cannot read the engine's {path}: {error!r}") from error


def world_size(folder: Path) -> int | None:
    """Returns the number of ranks of a model's TensorRT-LLM engine, or None if it has no engine."""
    with contextlib.suppress(RepositoryError, KeyError):
        if (model := StoredModel.read(folder)).is_trtllm_engine:
            return BuiltEngine.read(Path(model.parameters["gpt_model_path"])).world_size
    return None

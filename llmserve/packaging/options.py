"""What was asked of `llmserve package`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from llmserve.repository.errors import RepositoryError

_ALWAYS = ("source", "name", "triton_release", "max_batch_size")


@dataclass(frozen=True)
class PackageOptions:
    """Each field is named for its flag."""

    source: str
    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    tokenizer: str | None = None
    copy_weights: bool = False
    adapter: Mapping[str, str] = field(default_factory=dict)
    engine_arg: Mapping[str, Any] = field(default_factory=dict)
    max_batch_size: int | None = None
    context_length: int | None = None
    tensor_parallel_size: int | None = None
    pipeline_parallel_size: int | None = None
    triton_release: str | None = None
    backend: str | None = None
    engine_python: Path | None = None
    build: bool = False
    quantize: str | None = None
    calibration_data: Path | None = None
    beam_width: int | None = None
    speculative_decoding: str | None = None
    toolchain: Path | None = None
    input: Sequence[str] = ()
    output: Sequence[str] = ()
    no_dynamic_batching: bool = False
    preferred_batch_size: Sequence[int] = ()
    max_queue_delay_ms: float | None = None
    preserve_ordering: bool = False
    instances: int | None = None
    instance_kind: str | None = None
    precision: str | None = None

    def allow_only(self, what: str, *honoured: str) -> None:
        for name in (each.name for each in fields(self)):
            if getattr(self, name) and name not in (*_ALWAYS, *honoured):
                raise RepositoryError(f"--{name.replace('_', '-')} does not apply to {what}")

    def arguments(self, from_flags: Mapping[str, Any]) -> dict[str, Any]:
        """The engine's arguments: those that other flags imply, then `--engine-arg`."""
        if "model" in self.engine_arg:
            raise RepositoryError("give the model as SOURCE, not as an engine argument")
        return {key: value for key, value in from_flags.items() if value} | dict(self.engine_arg)

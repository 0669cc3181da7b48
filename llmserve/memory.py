"""Manages a process's memory while its models load, and afterwards."""

import ctypes
import gc


def release_free_memory() -> None:
    """Returns to the system what parsing a tokenizer has left free, which is tens of megabytes."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
        trim(0)


def defer_collections() -> None:
    """Until `freeze_objects`, saves the time that scanning would add to importing an engine."""
    gc.set_threshold(100_000)


def freeze_objects() -> None:
    """A full collection that had to scan the imported modules would stall every stream."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000)

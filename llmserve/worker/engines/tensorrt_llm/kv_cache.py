"""Follows how full the KV cache is, from the statistics of TensorRT-LLM's iterations."""

import threading
import time

from tensorrt_llm import LLM

from llmserve.logs import log

_POLL_SECONDS = 1


class CacheUsage:
    """Polls in a thread, because even `get_stats_async` blocks until the ranks have answered."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._share = 0.0
        threading.Thread(target=self._poll, name="kv-cache-usage", daemon=True).start()

    def __call__(self) -> float:
        return self._share

    def _poll(self) -> None:
        while self._llm._check_health():
            try:
                self._share = self._read()
            except Exception:
                log.debug("TensorRT-LLM gave no statistics", exc_info=True)
            time.sleep(_POLL_SECONDS)

    def _read(self) -> float:
        if not (iterations := self._llm.get_stats(timeout=_POLL_SECONDS)):
            return 0  # An idle engine reports nothing, and holds no blocks.
        cache = iterations[-1]["kvCacheStats"]
        return float(cache["usedNumBlocks"] / cache["maxNumBlocks"])

import os
import pickle
import queue
import signal
import threading

from tensorrt_llm.executor import RequestError, RequestOutput
from tensorrt_llm.llmapi.llm_args import LlmArgs
from tensorrt_llm.rank import Rank, Request

# Trap: MPI and CUDA start on import, so later changes to their variables have no effect.
ENVIRONMENT = dict(os.environ)


class LLM:
    def __init__(self, **arguments):
        if "OMPI_COMM_WORLD_RANK" in ENVIRONMENT:  # Trap.
            raise RuntimeError("MPI cannot spawn ranks from inside another job")
        self.args = LlmArgs(**arguments)
        self.rank = Rank(self.args)
        self.background_error = None
        """A test sets this to an exception that has ended a rank."""
        signal.signal(signal.SIGUSR1, lambda *_: self.rank.break_cuda())
        self._thread = threading.Thread(target=self.rank.run, daemon=True)
        self._thread.start()

    def generate_async(self, inputs, params, lora_request=None, streaming=False, cache_salt=None):
        if self.background_error:  # Trap: only a new request finds out.
            self.shutdown()
            raise self.background_error
        if not self._check_health():
            raise RuntimeError("LLM is shutting down")
        if not self.args.enable_chunked_prefill and len(inputs) > self.args.max_num_tokens:  # Trap.
            raise RequestError("the prompt is longer than max_num_tokens")
        result = RequestOutput()
        params = pickle.loads(pickle.dumps(params))  # A rank is a process of its own.
        self.rank.waiting.put(Request(inputs, params, lora_request, streaming, cache_salt, result))
        return result

    def get_stats(self, timeout=2):
        """Trap: this blocks, and an idle engine reports nothing, not even that it is idle."""
        try:
            iterations = [self.rank.stats.get(timeout=timeout)]
        except queue.Empty:
            return []
        return iterations + [self.rank.stats.get() for _ in range(self.rank.stats.qsize())]

    def _check_health(self):
        """Trap: this says only whether `shutdown` has been called."""
        return self._thread.is_alive()

    def shutdown(self):
        self.rank.waiting.put(None)
        self._thread.join()

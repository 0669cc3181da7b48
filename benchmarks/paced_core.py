"""Stands in for vLLM's engine core, so that frontends can be compared at a GPU's pace on a CPU.

It speaks vLLM's own ZeroMQ protocol, and runs on vLLM's Python. A frontend that has no local engine
takes it for a remote one. Like the real core, it sends one message a step, with the scheduler's
statistics and each request's events, which the frontends then turn into metrics.
"""

import json
import sys
import time
from dataclasses import dataclass
from typing import Any

import zmq
from msgspec.msgpack import decode, encode

from benchmarks.pace import CALL_TOKENS, CONTEXT, INSTANT_TOKENS, STEP_SECONDS

_ADD, _ABORT, _UTILITY = b"\x00", b"\x01", b"\x03"
_STOP, _LENGTH = 0, 1
_QUEUED, _SCHEDULED = 1, 2
_SIZES = ("world", "data_parallel", "tensor_parallel", "pipeline_parallel")
_READY = {
    **{f"{name}_size": 1 for name in (*_SIZES, "decode_context_parallel")},
    "max_model_len": CONTEXT,
    "num_gpu_blocks": 10**6,
    "block_size": 16,
    "dp_stats_address": None,
    "dtype": "float32",
    "vllm_version": "0",
    "data_parallel_rank": 0,
    "max_num_seqs": 8192,
    "max_num_batched_tokens": 8192,
    "instance_id": "paced",
    "supports_lora": False,
    "max_loras": 0,
}


@dataclass(slots=True)
class _Request:
    unsent: list[int]
    """These are in reverse order."""
    finish_reason: int
    is_paced: bool
    prompt_tokens: int
    """This is 0 once the first token has been sent."""


class PacedCore:
    def __init__(self, handshake_port: int, filler: list[int], call: list[int]) -> None:
        self._filler, self._call = filler, call
        self._requests: dict[str, _Request] = {}
        self._context = zmq.Context()
        handshake = self._connect(zmq.DEALER, f"tcp://127.0.0.1:{handshake_port}")
        handshake.send(encode({"status": "HELLO", "local": False, "headless": True}))
        addresses = decode(handshake.recv())["addresses"]
        self._inputs = self._connect(zmq.DEALER, addresses["inputs"][0])
        self._outputs = self._connect(zmq.PUSH, addresses["outputs"][0])
        self._inputs.send(encode(_READY))
        handshake.send(encode({"status": "READY", "local": False, "headless": True}))

    def run(self) -> None:
        while True:
            self._receive()
            due = time.monotonic()
            while self._requests:
                due += STEP_SECONDS * next(iter(self._requests.values())).is_paced
                while self._inputs.poll(max(0, due - time.monotonic()) * 1000):
                    self._receive()
                due = max(due, time.monotonic() - STEP_SECONDS)
                self._step()

    def _connect(self, kind: int, address: str) -> Any:
        socket = self._context.socket(kind)
        socket.identity, socket.sndhwm, socket.rcvhwm = b"\0\0", 0, 0
        socket.connect(address)
        return socket

    def _receive(self) -> None:
        kind, payload, *_ = self._inputs.recv_multipart()
        message = decode(payload)
        if kind == _ADD:
            key, prompt, _, sampling, *_ = message
            if (count := sampling.get("max_tokens", 16)) == CALL_TOKENS:
                self._requests[key] = _Request(self._call[::-1], _STOP, False, len(prompt))
            else:
                tokens = (self._filler * count)[:count]
                self._requests[key] = _Request(tokens, _LENGTH, count > INSTANT_TOKENS, len(prompt))
        elif kind == _ABORT:
            for key in message:
                self._requests.pop(key, None)
        elif kind == _UTILITY:
            result = ["generate"] if message[2] == "get_supported_tasks" else None
            answer = [message[1], None, [None, result]]
            self._outputs.send(encode([0, [], None, time.monotonic(), answer]))

    def _step(self) -> None:
        now, outputs, finished, prefilled = time.monotonic(), [], [], []
        for key, request in self._requests.items():
            output: list[Any] = [key, [request.unsent.pop()], None, None, None, None]
            if not request.unsent:
                output[-1] = request.finish_reason
                finished.append(key)
            if count := request.prompt_tokens:
                events = [{"type": kind, "timestamp": now} for kind in (_QUEUED, _SCHEDULED)]
                prefill = {"num_prompt_tokens": count, "num_computed_tokens": count}
                output += [None, events, None, None, None, prefill]
                prefilled.append(count)
                request.prompt_tokens = 0
            outputs.append(output)
        for key in finished:
            del self._requests[key]
        cache = {"reset": False, "requests": len(prefilled), "queries": sum(prefilled), "hits": 0}
        statistics = {
            "num_running_reqs": len(self._requests),
            "num_waiting_reqs": 0,
            "num_skipped_waiting_reqs": 0,
            "step_counter": 0,
            "current_wave": 0,
            "kv_cache_usage": len(self._requests) / _READY["max_num_seqs"],
            "kv_cache_eviction_events": [],
            "waiting_lora_adapters": {},
            "running_lora_adapters": {},
            "prefix_cache_stats": cache
            | dict.fromkeys(("preempted_requests", "preempted_queries", "preempted_hits"), 0),
        }
        self._outputs.send(encode([0, outputs, statistics, now, None, finished or None]))


if __name__ == "__main__":
    PacedCore(int(sys.argv[1]), *map(json.loads, sys.argv[2:])).run()

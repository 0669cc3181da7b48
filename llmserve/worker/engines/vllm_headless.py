"""Runs one node's share of a vLLM engine that another node leads, as `vllm serve --headless`."""

import contextlib
import dataclasses
import socket
import threading
import time
from collections.abc import Callable

from vllm.entrypoints.cli.serve import make_arg_parser, run_headless
from vllm.utils.argparse_utils import FlexibleArgumentParser

from llmserve.logs import log
from llmserve.worker.engines.vllm_config import engine_arguments, set_environment
from llmserve.worker.engines.vllm_tokenizer import tokenizer_for_grammars
from llmserve.worker.spec import ModelSpec

_RETRY_SECONDS = 1
# With these, a leader whose machine has vanished is noticed within a minute.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 6}


def run(spec: ModelSpec, on_leader_lost: Callable[[], None]) -> None:
    """Returns once one of this node's workers has died."""
    arguments = engine_arguments(spec)
    set_environment(spec, arguments)
    if arguments.nnodes > 1:
        leader = arguments.master_addr, arguments.master_port
        log.info("Node %d is waiting for its leader at %s:%d", arguments.node_rank, *leader)
        threading.Thread(target=_watch, args=(leader, on_leader_lost), daemon=True).start()
    # `run_headless` also reads flags that are not the engine's, and those differ between releases.
    flags = make_arg_parser(FlexibleArgumentParser()).parse_args([])
    for field in dataclasses.fields(arguments):
        setattr(flags, field.name, getattr(arguments, field.name))
    flags.api_server_count = 0
    # A data-parallel node enforces grammars itself.
    with tokenizer_for_grammars(arguments.create_model_config()) as changes:
        vars(flags).update(changes)
        run_headless(flags)


def _watch(leader: tuple[str, int], on_lost: Callable[[], None]) -> None:
    """Holds an idle connection to the leader's torch.distributed store, which ends with its engine.

    vLLM's workers would wait for a dead leader for ever, and so never join the one that follows it.
    """
    with _connect(leader) as store, contextlib.suppress(OSError):
        log.info("The leader has answered")
        store.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            store.setsockopt(socket.IPPROTO_TCP, option, value)
        store.recv(1)
    on_lost()


def _connect(address: tuple[str, int]) -> socket.socket:
    while True:
        try:
            return socket.create_connection(address)
        except OSError:
            time.sleep(_RETRY_SECONDS)

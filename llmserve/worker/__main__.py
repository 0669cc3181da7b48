"""Starts the engine's process. It imports packages late, so that it can report a missing one."""

import asyncio
import json
import os
import select
import signal
import socket
import sys
import threading
import time
from importlib.util import find_spec

from llmserve.logs import configure_logging, discard_unread_output, log
from llmserve.memory import defer_collections
from llmserve.worker import wire

_SHUTDOWN_SECONDS = 3


def _die_with_relay(relay: socket.socket) -> None:
    """Exits once the relay has gone. It needs a thread, as loading or shutting down can hang."""
    poll = select.poll()
    poll.register(relay, select.POLLRDHUP)
    poll.poll()
    time.sleep(_SHUTDOWN_SECONDS)
    _exit_with_workers()


def _exit_with_workers() -> None:
    # The relay made this process the leader of a group, which vLLM's workers have joined. SIGKILL
    # would also end Python's resource tracker, which has to remove their shared memory.
    os.killpg(os.getpid(), signal.SIGTERM)
    os._exit(1)


def _new_loop() -> asyncio.AbstractEventLoop:
    """vLLM's environment has uvloop, and so does llmserve's own. Another engine's may not."""
    if not find_spec("uvloop"):
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


def main() -> None:
    launch = wire.Launch(**json.loads(sys.argv[1]))
    defer_collections()
    discard_unread_output()  # Libraries print as they load, and the terminal may have closed.
    configure_logging(launch.log_level)
    vllm_level = "INFO" if launch.log_level == "debug" else "WARNING"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", vllm_level)
    relay = socket.socket(fileno=launch.socket)
    relay.set_inheritable(False)

    threading.Thread(target=_die_with_relay, args=(relay.dup(),), daemon=True).start()
    try:
        from llmserve.worker.host import run

        with asyncio.Runner(loop_factory=_new_loop) as runner:
            runner.run(run(launch, relay))
    except ModuleNotFoundError as error:
        advice = f"{sys.executable} cannot import {error.name}: install it there"
        relay.sendall(wire.pack(wire.Kind.NOT_LOADED, payload=advice.encode()))
    except Exception:
        log.exception("%s: the engine failed", launch.model)
    finally:
        _exit_with_workers()


if __name__ == "__main__":
    main()

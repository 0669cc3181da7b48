"""Runs many `llmserve` commands in one process, so that its imports are paid for once.

Each line of standard input is a command, and is answered by a line of standard output.
"""

import json
import os
import runpy
import signal
import sys
import tempfile
import traceback

TIMEOUT_SECONDS = 120


def run(arguments):
    sys.argv = ["llmserve", *arguments]
    try:
        runpy.run_module("llmserve", run_name="__main__")
    except SystemExit as end:
        return end.code or 0
    except Exception:
        traceback.print_exc()
        return "crashed"
    return 0


def main():
    replies = os.fdopen(os.dup(1), "w")
    environment = dict(os.environ)
    for line in sys.stdin:
        arguments, variables = json.loads(line)
        os.environ.clear()
        os.environ.update(environment | variables)
        with tempfile.TemporaryFile("w+") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            signal.alarm(TIMEOUT_SECONDS)
            status = run(arguments)
            signal.alarm(0)
            sys.stdout.flush()
            sys.stderr.flush()
            output.seek(0)
            print(json.dumps([status, output.read()]), file=replies, flush=True)


if __name__ == "__main__":
    main()

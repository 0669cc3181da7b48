"""Stands in for the `mpirun` of Open MPI 4.1.

It binds each rank to one core unless it is told not to. On SIGTERM it gives the ranks one second.
"""

import os
import signal
import subprocess
import sys
import time
from itertools import groupby

words = sys.argv[1:]
options, words = words[: words.index("-n")], words[words.index("-n") :]
commands = [list(group)[2:] for is_colon, group in groupby(words, ":".__eq__) if not is_colon]
if "--bind-to none" not in " ".join(options):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
ranks = [subprocess.Popen(command) for command in commands]


def abort(*_):
    for rank in ranks:
        rank.terminate()
    time.sleep(1)
    for rank in ranks:
        rank.kill()
    sys.exit(1)


signal.signal(signal.SIGTERM, abort)
while None in (statuses := [rank.poll() for rank in ranks]):
    if any(statuses):  # One rank's failure ends them all.
        abort()
    time.sleep(0.05)
sys.exit(max(statuses))

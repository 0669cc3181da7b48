"""Configures pytest for every suite, and says how `scripts/test` shares tests between processes."""

import gc
import os
import signal
import sys

import pytest
from hypothesis import settings

# There is one more process than a small machine has cores, because servers spend time waiting.
WORKERS = 3
# If one of these started late, it would still be running when the rest had finished.
LONGEST_GROUPS = {"engine", "e2e.test_replicas", "e2e.test_transformers_engine"}

# At the default threshold, much of the time goes on scanning torch's and the SDK's objects.
gc.set_threshold(100_000)

# Without cached bytecode, every server, stub and engine would compile its imports again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# Servers run in sessions of their own, so only their fixtures can stop them.
signal.signal(signal.SIGTERM, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, max_examples=100, deadline=None, database=None
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--engine",
        default="transformers",
        help="The real engine that tests/e2e/engine runs on.",
    )
    parser.addoption("--engine-python", help="The interpreter that has that engine.")
    parser.addoption(
        "--engine-arg", action="append", default=[], help="An engine argument for tests/gpu."
    )


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """Runs the whole suite in parallel, and tests chosen by path or `-k` in one process."""
    is_whole = config.args_source is pytest.Config.ArgsSource.TESTPATHS
    return WORKERS if is_whole and not config.option.keyword else 0


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Gives torch one thread, because OpenMP's threads spin while they wait for a busy core."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def group_of(item):
    """Names the tests that may share a server: those of one file, or all of tests/e2e/engine."""
    folder = item.path.parent.name
    return folder if folder == "engine" else f"{folder}.{item.path.stem}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Keeps each group of tests in one process, and starts the longest groups first."""
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: group_of(item) not in LONGEST_GROUPS)
        for item in items:
            item.add_marker(pytest.mark.xdist_group(group_of(item)))


def pytest_collection_finish():
    gc.freeze()

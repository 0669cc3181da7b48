import gc

from hypothesis import settings

# At the default threshold, much of the time goes on scanning torch's and the SDK's objects.
gc.set_threshold(100_000)

settings.register_profile(
    "seeded", derandomize=True, max_examples=100, deadline=None, database=None
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--engine",
        default="transformers",
        choices=["transformers", "vllm"],
        help="The real engine that tests/e2e/engine runs on.",
    )
    parser.addoption("--engine-python", help="The interpreter that has that engine.")
    parser.addoption(
        "--engine-arg", action="append", default=[], help="An engine argument for tests/gpu."
    )


def pytest_collection_finish():
    gc.freeze()

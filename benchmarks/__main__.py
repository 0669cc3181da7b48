"""Runs the benchmarks, and prints a Markdown table."""

import argparse
import resource
import shlex
from pathlib import Path

from benchmarks import (
    engines,
    frontends,
    isolation,
    masks,
    operations,
    priority,
    prompts,
    requests,
    reranking,
    retrieval,
    scaling,
    streaming,
    tensors,
)
from benchmarks.report import Bench

_BENCHMARKS = {
    "frontends": frontends.frontends,
    "scaling": scaling.scaling,
    "cost": streaming.cost,
    "capacity": streaming.capacity,
    "structured": streaming.structured,
    "unstreamed": requests.unstreamed,
    "storing": requests.storing,
    "interference": requests.interference,
    "isolation": isolation.isolation,
    "scraping": requests.scraping,
    "conversation": prompts.conversation,
    "formats": prompts.formats,
    "masks": masks.masks,
    "memory": requests.memory,
    "help": requests.help_text,
    "faults": operations.faults,
    "overload": operations.overload,
    "priority": priority.priority,
    "confinement": retrieval.confinement,
    "catalogue": retrieval.catalogue,
    "batching": tensors.batching,
    "pipelines": tensors.pipelines,
    "transformers": engines.transformers,
    "rerank": reranking.rerank,
    "vllm": engines.vllm,
    "prefixes": operations.prefixes,
}


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(_BENCHMARKS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--vllm-python", type=Path, help="An interpreter that has vLLM.")
    parser.add_argument(
        "--stock",
        type=shlex.split,
        default=[],
        metavar="COMMAND",
        help="Runs Triton's own frontend on loopback, given {repository} and {port}.",
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="Where to draw `capacity`.")
    given = parser.parse_args()
    if unknown := set(given.names) - _BENCHMARKS.keys():
        parser.error(f"there is no benchmark named {min(unknown)}")

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    bench = Bench(given.rounds, given.stock, given.vllm_python, given.plot)
    print("| Measure | Median (range) | Target |\n|---|---|---|")
    for name in given.names or _BENCHMARKS:
        _BENCHMARKS[name](bench)
    print(f"\nTargets missed: {len(bench.missed)}")


main()

"""Prints the configurations that llmserve and `vllm serve` resolve. It runs on vLLM's Python.

Standard input holds the cases as a JSON object, and the last line of output has a result for each.
"""

import contextlib
import dataclasses
import json
import os
import sys
from unittest import mock

from vllm.engine import arg_utils
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.entrypoints.launchers.api_server.entry import build_async_engine_client
from vllm.utils.argparse_utils import FlexibleArgumentParser

from llmserve.worker.engines import vllm_headless
from llmserve.worker.engines.vllm import _speculation_refuses_min_p, load
from llmserve.worker.engines.vllm_config import engine_arguments
from llmserve.worker.placement import Instance
from llmserve.worker.spec import ModelSpec


class Resolved(Exception):
    pass


def config_of(start):
    """Runs a coroutine that starts an engine, up to the point where it has its configuration."""

    def stop(self, vllm_config, **options):
        raise Resolved(dict(flatten(vllm_config)) | dict(flatten(options, "AsyncLLM.")))

    with mock.patch("vllm.v1.engine.async_llm.AsyncLLM.__init__", stop):
        try:
            start.send(None)
        except Resolved as resolved:
            return resolved.args[0]
    raise AssertionError("The engine was not created.")


def config_of_headless(spec):
    """Runs a headless node up to the point where it would start its workers."""
    with (
        mock.patch("vllm.entrypoints.cli.serve.MultiprocExecutor") as executor,
        mock.patch.object(vllm_headless, "_watch"),
    ):
        vllm_headless.run(spec, on_leader_lost=None)
    return dict(flatten(executor.call_args.args[0]))


def flatten(value, prefix=""):
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
        }
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from flatten(item, f"{prefix}{name}.")
    else:
        yield prefix.rstrip("."), repr(value)


def reporting_an_h100():
    """The rest of vLLM still sees the CPU, because this build can run on nothing else."""
    get_defaults = arg_utils.EngineArgs.get_batch_defaults
    h100 = {
        "is_cpu.return_value": False,
        "is_tpu.return_value": False,
        "get_device_name.return_value": "NVIDIA H100 80GB HBM3",
        "get_device_total_memory.return_value": 81559 * 2**20,
    }

    def on_h100(world_size):
        with mock.patch.object(arg_utils, "current_platform", mock.Mock(**h100)):
            return get_defaults(world_size)

    return mock.patch.object(arg_utils.EngineArgs, "get_batch_defaults", staticmethod(on_h100))


def resolve(parser, arguments, flags=None, h100=False, instance=(), environment=()):
    result = {}
    with reporting_an_h100() if h100 else contextlib.nullcontext():
        with mock.patch.dict(os.environ, environment):
            result["ours"] = config_of(load(ModelSpec(arguments, instance=Instance(*instance))))
            result["gpus"] = os.environ.get("CUDA_VISIBLE_DEVICES")
        if arguments.get("speculative_config"):
            config = engine_arguments(ModelSpec(arguments)).create_engine_config()
            configs = config.speculative_config, None
            result["refuses min_p"] = list(map(_speculation_refuses_min_p, configs))
        if arguments.get("nnodes"):
            with mock.patch.dict(os.environ, environment):
                result["headless"] = config_of_headless(ModelSpec(arguments | {"node_rank": 1}))
        if flags:
            with mock.patch.dict(os.environ, environment):
                client = build_async_engine_client(parser.parse_args(flags))
                result["theirs"] = config_of(client.__aenter__())
    return result


if __name__ == "__main__":
    parser = make_arg_parser(FlexibleArgumentParser())
    print(
        json.dumps({name: resolve(parser, **case) for name, case in json.load(sys.stdin).items()})
    )

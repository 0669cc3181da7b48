"""`llmserve triton`: the half of a split deployment that has the GPUs."""

import contextlib
import logging
import socket

from llmserve.api.app import create_operator_app
from llmserve.backends.recognition import generates_text
from llmserve.backends.steps import StepBackend
from llmserve.cli.errors import UsageError
from llmserve.cli.examining import checked_repository
from llmserve.cli.lifetime import answering, interruptible, run_until_signalled
from llmserve.cli.listener import address_of, listen, url_of
from llmserve.cli.own_triton import OwnTriton, listing
from llmserve.cli.settings import ReplicaSettings
from llmserve.generation.errors import Unavailable
from llmserve.metrics.sources import Scraper
from llmserve.serving.loading import failures_in, load_all
from llmserve.triton.base import ModelVersion, Triton
from llmserve.triton.errors import TritonError
from llmserve.triton.installation import find_or_install
from llmserve.triton.launch import Ports
from llmserve.triton.process import scratch_dir
from llmserve.triton.tensors import Signature

log = logging.getLogger("llmserve")


def run_replica(settings: ReplicaSettings) -> None:
    assert settings.model_repository
    with (
        interruptible(),
        listen(settings.host, settings.metrics_port, "--metrics-port") as listener,
        scratch_dir() as scratch,
    ):
        repository = checked_repository(settings.model_repository)
        installation = find_or_install()
        ports = settings.ports(address_of(listener), is_bundled=installation.is_bundled)
        own = OwnTriton(settings, installation, scratch, repository, ports)
        run_until_signalled(_serve(own, listener, ports))


async def _serve(own: OwnTriton, listener: socket.socket, ports: Ports) -> None:
    loading = True

    async def check_ready() -> None:
        if loading or not await _can_serve(connection.triton):
            raise Unavailable("No model can serve.")

    async with own.run() as connection:
        scraper = Scraper(triton=connection.metrics, engines_dir=connection.engines_dir)
        async with answering(create_operator_app(scraper.scrape, check_ready), listener):
            faults = connection.unloadable | await load_all(connection.triton, connection.to_load)
            index, loading = await connection.triton.index(), False
            faults = failures_in(index) | faults
            names = sorted({row.name for row in index if row.state == "READY"})
            if faults and not await _can_serve(connection.triton):
                raise UsageError(listing(faults))
            for name, fault in faults.items():
                log.warning("Not serving %s: %s", name, fault)
            url = url_of(listener)
            grpc = f"{url.removeprefix('http://').rpartition(':')[0]}:{ports.grpc}"
            print(
                f"\nTriton has loaded {', '.join(names) or 'nothing'}. For a frontend:\n\n"
                f"  llmserve serve --triton-url {grpc} --triton-metrics-url {url}/metrics\n",
                flush=True,
            )
            raise await connection.death()


async def _can_serve(triton: Triton) -> bool:
    with contextlib.suppress(TritonError):
        for row in await triton.index():
            model = ModelVersion(row.name, row.version)
            if row.state != "READY":
                continue
            signature = Signature(await triton.config(model))
            if StepBackend.fits(signature):
                if await StepBackend.answers(triton, model):
                    return True
            elif generates_text(signature):
                return True
    return False

"""Starting a Triton of our own, as a child or in this process."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from llmserve.cli.errors import UsageError
from llmserve.cli.examining import Preflight, current_models
from llmserve.cli.listener import listen
from llmserve.cli.settings import TritonSettings
from llmserve.doctor.machine import Machine
from llmserve.metrics.sources import Source, http_source
from llmserve.repository.engine import BuiltEngine
from llmserve.repository.errors import RepositoryError
from llmserve.repository.layout import family_of, folder_name
from llmserve.repository.reader import StoredModel
from llmserve.serving.profiles import Profiles
from llmserve.triton.base import Triton
from llmserve.triton.embedded import embed
from llmserve.triton.errors import TritonError
from llmserve.triton.installation import Installation
from llmserve.triton.launch import Launch, Ports
from llmserve.triton.process import TritonProcess
from llmserve.triton.tensors import parameters_of
from llmserve.worker.staging import stage_backends

log = logging.getLogger("llmserve")


@dataclass(frozen=True)
class Connection:
    """A Triton that is running, ours or not."""

    triton: Triton
    metrics: Source | None
    death: Callable[[], Awaitable[TritonError]] = asyncio.Future
    engines_dir: Path | None = None
    to_load: list[str] = field(default_factory=list)
    unloadable: dict[str, str] = field(default_factory=dict)
    fault_in: Callable[[str], str | None] = lambda _: None


class OwnTriton:
    """Making one checks the repository, and is slow enough to do before the event loop starts."""

    def __init__(
        self,
        settings: TritonSettings,
        installation: Installation,
        scratch: Path,
        repository: Path,
        ports: Ports | None,
        profiles: Profiles | None = None,
    ) -> None:
        self._installation = installation
        machine = Machine.detect(installation).but(gpus=0 if settings.gpu is False else None)
        if settings.gpu and not machine.gpus:
            raise UsageError("a GPU is required (--gpu, TRITON_GPU_ENABLED), and none is visible")
        if ports:
            for port in filter(None, (ports.grpc, ports.http)):
                listen(
                    ports.host, port, "its flag"
                ).close()  # Or Triton says so only after loading.

        self._preflight = Preflight(repository, machine, settings.default_parameters, profiles)
        wanted = _wanted(settings, repository)
        self._unloadable = self._preflight.faults(wanted)
        self._sound = [name for name in wanted if name not in self._unloadable]
        if wanted and not self._sound:
            raise UsageError(listing(self._unloadable))

        is_explicit = settings.model_control_mode == "explicit"
        # Whoever reaches the ports of a Triton that takes orders to load can make it run code.
        controlled = is_explicit or not ports
        engines = current_models(repository) if is_explicit else self._sound
        self._launch = Launch(
            _plainly_named(repository, scratch, None if controlled else self._sound),
            scratch / "backends",
            scratch,
            controlled=controlled,
            ports=ports,
            engine_ranks={n: ranks for n in engines if (ranks := _world_size(repository / n))},
            engines_reload=is_explicit,
            environment={"CUDA_VISIBLE_DEVICES": ""} if settings.gpu is False else {},
            show_log=settings.log_level == "debug" or settings.tritonserver_log_verbose_level > 0,
            verbosity=settings.tritonserver_log_verbose_level,
        )
        self._engines_dir = scratch / "engines"
        self._engines_dir.mkdir()
        stage_backends(
            self._launch.backends_dir,
            installation.backends_dir,
            self._engines_dir,
            stub_only=installation.environment,
            log_level=settings.log_level,
            default_parameters=settings.default_parameters,
        )

    @contextlib.asynccontextmanager
    async def run(self, *, in_process: bool = False) -> AsyncIterator[Connection]:
        log.info("Starting Triton")
        launch = self._launch
        rest = (
            self._engines_dir,
            self._sound * launch.controlled,
            self._unloadable,
            self._fault_in,
        )
        if in_process:
            async with embed(self._installation, launch) as embedded:
                yield Connection(embedded, embedded.metrics, asyncio.Future, *rest)
            return
        process = TritonProcess(self._installation, launch)
        async with process.run() as client, http_source(launch.metrics_socket) as metrics:
            yield Connection(client, metrics, process.death, *rest)

    def _fault_in(self, name: str) -> str | None:
        return self._preflight.faults([name]).get(name)


def listing(faults: dict[str, str]) -> str:
    return "; ".join(f"{name}: {fault}" for name, fault in faults.items())


def _wanted(settings: TritonSettings, repository: Path) -> list[str]:
    current = current_models(repository)
    if settings.model_control_mode == "none" or settings.load_model == ["*"]:
        if not current:
            raise UsageError(f"the model repository {repository} holds no model")
        return current
    by_family = {family_of(name): name for name in current}
    for name in settings.load_model:
        if name not in current and folder_name(name) not in by_family:
            raise UsageError(f"--load-model: the repository has no model '{name}'")
    return [by_family.get(folder_name(name), name) for name in settings.load_model]


def _plainly_named(repository: Path, scratch: Path, only: list[str] | None) -> Path:
    """Triton passes its paths through a shell."""
    link = scratch / "repository"
    if only is None:
        link.symlink_to(repository)
        return link
    link.mkdir()
    for name in only:
        (link / name).symlink_to(repository / name)
    return link


def _world_size(folder: Path) -> int | None:
    with contextlib.suppress(RepositoryError, KeyError):
        if (model := StoredModel.read(folder)).is_engine:
            return BuiltEngine.read(Path(parameters_of(model.config)["gpt_model_path"])).world_size
    return None

"""Starts llmserve's own Triton, as a child process or embedded in this one."""

import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from pathlib import Path

from llmserve.control.flags import Flags
from llmserve.control.loader import Replica
from llmserve.control.loads import Loads
from llmserve.control.supervisor import Supervisor
from llmserve.doctor.machine import Machine, Overrides
from llmserve.errors import RepositoryError, UsageError, join_errors
from llmserve.logs import log
from llmserve.metrics.multiprocess import MultiprocessFolder
from llmserve.metrics.sources import Source, folder_source, http_reader, socket_sources
from llmserve.repository.engine import world_size
from llmserve.repository.layout import CONFIG, family_of, folder_name
from llmserve.repository.profiles import Profiles
from llmserve.repository.reader import StoredModel, current_models
from llmserve.repository.rollout import LoadPlan, plan_for
from llmserve.runtime.listener import listen
from llmserve.runtime.preflight import Preflight
from llmserve.runtime.settings import TritonSettings
from llmserve.triton.embedded import embed
from llmserve.triton.installation import Installation
from llmserve.triton.launch import Launch, Ports
from llmserve.triton.process import TritonProcess, client_for
from llmserve.triton.stubs import find_stubs
from llmserve.worker.staging import stage_backends

LOCAL_REPLICA = "Triton"
_MULTIPROCESS = "PROMETHEUS_MULTIPROC_DIR"


class LocalTriton:
    """The constructor checks the repository. That is slow, so call it before the event loop."""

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
        gpus = 0 if settings.gpu is False else None
        machine = Machine.detect(installation).with_overrides(Overrides(gpus=gpus))
        if settings.gpu and not machine.gpus:
            raise UsageError("a GPU is required (--gpu, TRITON_GPU_ENABLED), and none is visible")
        if ports:  # Triton itself would report a taken port only after loading its models.
            for port in filter(None, (ports.grpc, ports.http)):
                listen(ports.host, port, "its flag").close()

        is_explicit = settings.model_control_mode == "explicit"
        # A Triton with open ports may have other frontends, which share only its repository.
        flags = Flags([scratch, repository] if ports else [scratch])
        self.loads = Loads(repository, flags, settings.load_timeout, bool(machine.gpus))
        self.preflight = Preflight(
            repository, machine, settings.default_parameters, profiles, installation.private_python
        )
        requested, self._unloadable = _plan_loads(settings, repository)
        self._unloadable |= self.preflight.load_errors(requested)
        self.plan = {name: requested[name] for name in requested if name not in self._unloadable}
        if self._unloadable and not self.plan:
            raise UsageError(join_errors(self._unloadable))

        # Whoever reaches the ports of a Triton that accepts load requests can make it run code.
        explicit_control = is_explicit or not ports
        engines = current_models(repository) if is_explicit else self.plan
        self.launch = launch = Launch(
            _repository_view(repository, scratch, None if explicit_control else self.plan),
            scratch / "backends",
            scratch,
            explicit_control=explicit_control,
            ports=ports,
            engine_ranks={n: ranks for n in engines if (ranks := world_size(repository / n))},
            engines_reload=is_explicit,
            environment={"CUDA_VISIBLE_DEVICES": ""} if settings.gpu is False else {},
            show_log=settings.log_level == "debug" or settings.tritonserver_log_verbose_level > 0,
            verbosity=settings.tritonserver_log_verbose_level,
            drain_seconds=settings.drain_seconds,
            load_seconds=settings.load_timeout,
            stall_seconds=settings.engine_timeout,
        )
        self.preflight = replace(self.preflight, can_add_ranks=is_explicit and launch.needs_mpi)
        if (installation.backends_dir / "vllm").exists():
            launch.multiprocess_dir.mkdir()
            environment = {**launch.environment, _MULTIPROCESS: str(launch.multiprocess_dir)}
            self.launch = replace(launch, environment=environment)
        launch.engines_dir.mkdir()
        stage_backends(
            launch.backends_dir,
            installation.backends_dir,
            launch.engines_dir,
            stub_only=[*installation.environment, _MULTIPROCESS],
            repository=repository,
            log_level=settings.log_level,
            stall_seconds=settings.engine_timeout,
            load_seconds=settings.load_timeout,
            default_parameters=settings.default_parameters,
        )

    @contextlib.asynccontextmanager
    async def run(self, *, in_process: bool = False) -> AsyncIterator[tuple[Replica, Supervisor]]:
        log.info("Starting Triton")
        launch = self.launch
        if in_process:
            async with embed(self._installation, launch) as embedded:
                supervisor = Supervisor(embedded, None, launch, self.loads)
                yield Replica(LOCAL_REPLICA, embedded, embedded.metrics), supervisor
            return
        process = TritonProcess(self._installation, launch)
        async with process.run() as client, http_reader(launch.metrics_socket) as metrics:
            supervisor = Supervisor(client, process, launch, self.loads)
            yield Replica(LOCAL_REPLICA, client, metrics), supervisor

    async def load(self, supervisor: Supervisor) -> dict[str, str]:
        """Loads the planned models, and returns the error of each one that is not served."""
        plan = self.plan if self.launch.explicit_control else {}
        return self._unloadable | await supervisor.load(plan)


def engine_sources(launch: Launch) -> Callable[[], list[Source]]:
    """Returns a function that lists the sources of llmserve's engines and the stock backend's."""

    def owners() -> dict[str, dict[str, str]]:
        stubs = find_stubs(launch.shm_prefix).items()
        return {str(pid): {"model": model.name, "version": model.version} for pid, model in stubs}

    folder = launch.multiprocess_dir
    stock = [folder_source(MultiprocessFolder(folder, owners))] if folder.exists() else []
    return lambda: [*socket_sources("engines", launch.engines_dir), *stock]


@contextlib.asynccontextmanager
async def connect(launch: Launch) -> AsyncIterator[Replica]:
    """Connects to the Triton that the first worker started."""
    async with (
        contextlib.aclosing(client_for(launch)) as client,
        http_reader(launch.metrics_socket) as metrics,
    ):
        yield Replica(LOCAL_REPLICA, client, metrics)


def _plan_loads(settings: TritonSettings, repository: Path) -> tuple[LoadPlan, dict[str, str]]:
    """Returns the models to load, and the error of each requested model that is left out."""
    families = sorted(map(family_of, current_models(repository)))
    if settings.model_control_mode == "explicit" and settings.load_model != ["*"]:
        for name in settings.load_model:
            if not {family_of(name), folder_name(name)}.intersection(families):
                raise UsageError(f"--load-model: the repository has no model '{name}'")
        named = {*map(family_of, settings.load_model), *map(folder_name, settings.load_model)}
        families = sorted(named.intersection(families))
    elif not families:
        raise UsageError(f"the model repository {repository} holds no model")
    plan, errors = LoadPlan(), {}
    for family in families:
        try:
            plan |= plan_for(repository, family)
        except RepositoryError as error:
            errors[family] = str(error)
    return plan, errors


def _repository_view(repository: Path, scratch: Path, only: LoadPlan | None) -> Path:
    """Links to the repository from a plain path, because Triton passes paths through a shell.

    Without explicit model control Triton loads all that it sees, so `only` hides the rest.
    """
    view = scratch / "repository"
    if only is None:
        view.symlink_to(repository)
        return view
    view.mkdir()
    for name, versions in only.items():
        if not versions:
            (view / name).symlink_to(repository / name)
            continue
        (view / name).mkdir()
        config = StoredModel.read(repository / name).with_versions(versions).config
        (view / name / CONFIG).write_text(str(config), encoding="utf-8")
        for entry in (repository / name).iterdir():
            if entry.name != CONFIG:
                (view / name / entry.name).symlink_to(entry)
    return view

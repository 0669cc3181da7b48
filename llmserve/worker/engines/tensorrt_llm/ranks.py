"""Sets the variables that the ranks inherit. MPI reads them when TensorRT-LLM is imported."""

import os

from llmserve.logs import log
from llmserve.worker.placement import Instance, visible_gpus

_LAUNCHED_BY_MPI = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")
_LAUNCHER_PREFIXES = ("OMPI_", "PMIX_", "PMI_", "SLURM_")


def leave_mpi_job() -> None:
    """Hides the `mpirun` or `srun` that started Triton, so that the engine spawns its own ranks."""
    if any(name in os.environ for name in _LAUNCHED_BY_MPI):
        for name in list(os.environ):
            if name.startswith(_LAUNCHER_PREFIXES) and not name.startswith("OMPI_ALLOW_"):
                del os.environ[name]


def show_own_gpus(model: str, instance: Instance, needed: int) -> None:
    visible = visible_gpus()
    own = instance.gpus(needed, len(visible))
    if own.start:  # Left alone, rank 0 takes the first GPU.
        names = ",".join(visible[number] if visible else str(number) for number in own)
        log.info("%s: this instance has CUDA_VISIBLE_DEVICES=%s", model, names)
        os.environ["CUDA_VISIBLE_DEVICES"] = names

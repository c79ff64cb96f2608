"""How many ranks a launcher has started on this machine, as its variables tell."""

import os
import re

# A launcher may run inside one that is named after it, whose variables its ranks then inherit.
_COUNT_VARIABLES = (
    "LOCAL_WORLD_SIZE",  # torchrun and Accelerate
    "LOCAL_SIZE",  # DeepSpeed
    "OMPI_COMM_WORLD_LOCAL_SIZE",  # Open MPI
    "MV2_COMM_WORLD_LOCAL_SIZE",  # MVAPICH
    "MPI_LOCALNRANKS",  # MPICH and Intel MPI
    "PALS_LOCAL_SIZE",  # Cray's mpiexec
)
_SLURM_VARIABLE = "SLURM_STEP_TASKS_PER_NODE"

_COUNT = r"0*[1-9][0-9]{0,8}"
_SLURM_RUN = re.compile(rf"(?P<ranks>{_COUNT})(?:\(x(?P<machines>{_COUNT})\))?")


def local_rank_count() -> int:
    """1 with no launcher. The message of a ValueError goes on from the name of a size."""
    for name in _COUNT_VARIABLES:
        if count := _variable(name):
            if not re.fullmatch(_COUNT, count):
                raise _unreadable(name)
            return int(count)
    return _slurm_rank_count() if _variable(_SLURM_VARIABLE) else 1


def _slurm_rank_count() -> int:
    """srun lists every machine: "4(x2),3" is two with four ranks each, and then one with three."""
    runs = []
    for text in _variable(_SLURM_VARIABLE).split(","):
        if not (run := _SLURM_RUN.fullmatch(text)):
            raise _unreadable(_SLURM_VARIABLE)
        runs.append((int(run["ranks"]), int(run["machines"] or 1)))
    if re.fullmatch(r"[0-9]{1,9}", own := _variable("SLURM_NODEID")):
        machines_so_far = 0
        for ranks, machines in runs:
            machines_so_far += machines
            if int(own) < machines_so_far:
                return ranks
    return max(ranks for ranks, _ in runs)  # a share that fits on any of them


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _unreadable(name: str) -> ValueError:
    return ValueError(f"cannot be shared among {name}={_variable(name)!r} ranks")

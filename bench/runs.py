"""What a training run is given and gives back. Only the run's own process imports PyTorch."""

import contextlib
import statistics
from dataclasses import dataclass, field

import slow_disk
from processes import DEEPSPEED_ENVIRONMENT, run_apart
from setups import Setup, Workload

WARM_UP_STEPS = 2
DEFAULT_FOLDER = "/var/tmp"


@dataclass(frozen=True)
class Job:
    workload: Workload
    setup: Setup
    steps: int
    folder: str
    digests_weights: bool = False
    save_step: str | None = None
    slow_disk_rate: float = 0  # bytes per second, or 0 for the disk as it is


@dataclass
class Outcome:
    imports_mib: int
    peak_mib: int = 0  # above the imports
    cache_growth_mib: int = 0
    step_seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    read_bytes: int = 0  # in the last step
    written_bytes: int = 0
    stolen_seconds: float = 0  # from each core, by a virtual machine's host
    disk_write_rate: float = 0  # bytes per second, just after a run under a budget
    disk_read_rate: float = 0
    slow_disk_rate: float = 0  # in place of those two
    weights: str = ""

    @property
    def seconds(self) -> float:
        return statistics.median(self.step_seconds[WARM_UP_STEPS:])

    def __str__(self) -> str:
        return (
            f"{self.seconds:6.2f} s/step, peak +{self.peak_mib} MiB, page cache "
            f"+{self.cache_growth_mib} MiB, read {self.read_bytes >> 20} and wrote "
            f"{self.written_bytes >> 20} MiB/step, last loss {self.losses[-1]:.6f}"
        )


def run(job: Job) -> Outcome:
    environment = DEEPSPEED_ENVIRONMENT.copy() if job.setup.system == "deepspeed" else {}
    if job.setup.returns_memory:
        environment["MALLOC_MMAP_THRESHOLD_"] = "65536"
    rate = job.slow_disk_rate
    with slow_disk.environment(rate) if rate else contextlib.nullcontext({}) as preload:
        return run_apart(_train, job, environment=environment | preload)


def _train(job: Job) -> Outcome:
    import trainers

    return trainers.train(job)

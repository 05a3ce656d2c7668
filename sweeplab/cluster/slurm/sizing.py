"""How many SLURM jobs a submission gets, and what each asks for, within the site's limits."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from sweeplab.cluster.backend import NoAnswer
from sweeplab.cluster.demand import Demand, Layout, Say
from sweeplab.cluster.slurm import scheduler
from sweeplab.cluster.slurm.site import Site
from sweeplab.sweep.errors import BadInput
from sweeplab.sweep.folder import Folder
from sweeplab.sweep.settings import megabytes, seconds
from sweeplab.sweep.submission import Options, Work
from sweeplab.sweep.sweep_file import Resources

WORTH_A_JOB_SECONDS = 600  # Shorter trials are packed until a worker has about this much to do.
MARGIN_MINUTES = 5  # For the warning before the time limit, and for starting up.


def flags(work: Work, site: Site) -> dict[str, Any]:
    """What one worker asks of sbatch."""
    resources = work.resources
    wanted: dict[str, Any] = {
        "nodes": resources.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": resources.cpus_per_node * work.slots,
        "requeue": True,
        "time": work.minutes,
        **site.model_dump(include={"partition", "account", "qos", "constraint"}),
    }
    if resources.gpus:
        parts = ["gpu" if site.gpu_flag == "gres" else None, site.gpu_type, str(resources.gpus_for(work.slots))]
        wanted[site.gpu_flag] = ":".join(filter(None, parts))
    if resources.memory:
        shares = wanted["cpus-per-task"] if site.memory_flag == "mem-per-cpu" else 1
        wanted[site.memory_flag] = f"{math.ceil(megabytes(resources.memory) * work.slots / shares)}M"
    extra = {flag: value for flag, value in site.sbatch.items() if value is not False}
    if resources.memory:  # SLURM refuses two ways of asking for it.
        extra = {flag: value for flag, value in extra.items() if flag not in ("mem", "mem-per-cpu", "mem-per-gpu")}
    return extra | {flag: value for flag, value in wanted.items() if value is not None}


def _try(work: Work, site: Site, tasks: int = 1) -> None:
    """Raises NoAnswer unless SLURM would take so many of these workers."""
    asked = flags(work, site) | ({"array": f"0-{tasks - 1}"} if tasks > 1 else {})
    words = [f"--{flag}" if value is True else f"--{flag}={value}" for flag, value in asked.items()]
    scheduler.run("sbatch", "--test-only", *words, "--wrap=true", flags=asked)


def _room(work: Work, site: Site, wanted: int) -> int:
    """The longest array, up to `wanted`, that the limits on submitted jobs allow today. One job is known to fit."""
    fits, too_many, tasks = 1, wanted + 1, wanted
    while fits < tasks:
        try:
            _try(work, site, tasks)
            fits = tasks
        except scheduler.Refused:
            too_many = tasks
        tasks = (fits + too_many) // 2
    return fits


class Sizing:
    def __init__(self, options: Options, say: Say) -> None:
        self._options, self._say, self.site = options, say, Site.model_validate(options.site)
        self.limits = scheduler.limits(self.site.partition) if scheduler.installed() else scheduler.Limits()
        self.minutes = math.ceil(seconds(self.site.max_time) / 60) if self.site.max_time else self.limits.minutes
        self.megabytes = megabytes(self.site.max_memory) if self.site.max_memory else self.limits.megabytes
        if not scheduler.installed():
            say("There is no SLURM on this machine, so this is not checked against its limits.")

    def resources(self, demand: Demand) -> Resources:
        return demand.resources(self._say, memory=self.megabytes, time=self.minutes and 60 * self.minutes)

    def check(self, work: Work) -> None:
        if scheduler.installed():
            _try(work, self.site)

    def slots(self, resources: Resources) -> int:
        """How many trials share a job."""
        site, bounds = self.site, []
        if resources.gpus:
            bounds.append(max(1, (site.gpus_per_job or 0) // resources.whole_gpus) * resources.trials_per_gpu)
        if site.cpus_per_job:
            bounds.append(site.cpus_per_job // resources.cpus_per_node)
        if resources.nodes > 1 or not bounds:
            return 1
        if resources.memory and self.megabytes:
            bounds.append(self.megabytes // megabytes(resources.memory))
        return max(1, min(bounds))

    def work(self, demand: Demand) -> Work:
        resources = self.resources(demand)
        typical = demand.measured_seconds or demand.stage.typical_seconds
        allowed = seconds(resources.time) if resources.time else None
        expected = min(filter(None, [allowed, typical]), default=WORTH_A_JOB_SECONDS)
        asked = self._options.workers
        slots = min(self.slots(resources), demand.count, asked or demand.count)
        worthwhile = min(self.site.max_workers, math.ceil(demand.count * expected / slots / WORTH_A_JOB_SECONDS))
        workers = min(math.ceil(demand.count / slots), asked // slots if asked else worthwhile)
        if workers > self.limits.array:
            self._say(
                f"{demand.name}: SLURM's arrays hold {self.limits.array} jobs, so its trials are packed into those."
            )
        return Work(count=demand.count, resources=resources, workers=min(workers, self.limits.array), slots=slots)

    def set_time_limit(self, work: Work) -> None:
        if work.resources.time:
            rounds = math.ceil(work.count / work.at_once)
            needed = math.ceil(rounds * seconds(work.resources.time) / 60) + MARGIN_MINUTES
            work.minutes = min(needed, self.minutes or needed)
        elif self.site.max_time:
            work.minutes = self.minutes

    def fit_queue(self, works: list[Work]) -> None:
        """Where the user may submit fewer jobs than planned, pack the trials into fewer."""
        wanted = sum(work.workers for work in works)
        largest = min(wanted, self.limits.array)
        if (room := _room(works[0], self.site, largest)) < largest:
            self._say(f"SLURM's limits leave room for {room} more of your jobs, so the trials are packed into fewer.")
            for _ in range(wanted - max(room, len(works))):
                max(works, key=lambda work: work.workers).workers -= 1
            for work in works:
                self.set_time_limit(work)


@contextlib.contextmanager
def refusing(problem: str) -> Iterator[None]:
    try:
        yield
    except NoAnswer as error:
        remedy = "Check that SLURM is up, then the resources and the site file; or use --on local"
        raise BadInput(f"{problem}: {error}. {remedy}.") from None


def place(folder: Folder, demands: list[Demand], options: Options, say: Say) -> Layout:
    works = {}
    with refusing("SLURM cannot be asked for its limits"):
        sizing = Sizing(options, say)
        for demand in demands:
            sizing.set_time_limit(work := sizing.work(demand))
            works[demand.name] = work
            with refusing(f"stages.{demand.name}: SLURM would not take this stage"):
                sizing.check(work)
        if scheduler.installed():
            sizing.fit_queue(list(works.values()))
    return Layout(works)

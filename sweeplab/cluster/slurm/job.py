"""What runs on each node of a SLURM job: a worker, and the decision whether to requeue it."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from sweeplab.cluster.signals import TIME_LIMIT_WARNING, StopFlag

if TYPE_CHECKING:
    from sweeplab.cluster.placement import Placement


def variable(name: str) -> int:
    return int(os.environ.get(f"SLURM_{name}", 0))


def node_address(index: int) -> str:
    """Of one of this job's nodes, whose name need not resolve."""
    from sweeplab.cluster.slurm import scheduler

    names = scheduler.run("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
    return scheduler.show("node", names[index], "NodeAddr")


def placement() -> "Placement":
    from sweeplab.cluster.placement import Placement, visible_gpus

    nodes = variable("JOB_NUM_NODES")
    return Placement(
        worker=variable("ARRAY_TASK_ID"),
        restarts=variable("RESTART_COUNT"),
        node=variable("NODEID"),
        nodes=nodes,
        address=node_address(0) if nodes > 1 else Placement.address,
        gpus=visible_gpus(),
        megabytes=variable("MEM_PER_NODE") or variable("MEM_PER_CPU") * variable("CPUS_ON_NODE"),
    )


def requeueing(root: Path, number: int, name: str, workers: str, stop: StopFlag, work: Callable[[], None]) -> None:
    """Do the work, and requeue the job if it was cut short. `workers` are the job's, as in `Folder.last_progress`."""
    from sweeplab.cluster.slurm import scheduler
    from sweeplab.cluster.slurm.site import Site
    from sweeplab.sweep.folder import CANCELLED, Folder

    folder, restarts, array = Folder(root), variable("RESTART_COUNT"), variable("ARRAY_JOB_ID")
    # The plain id of an array's last task is also that of the whole array.
    job = f"{array}_{variable('ARRAY_TASK_ID')}" if array else str(variable("JOB_ID"))

    def give_up(reason: str) -> None:
        remedy = "Save checkpoints, or choose a partition that lets a trial finish; then resume"
        folder.add_note(number, f"A job of {name} gave up: {reason} with no trial finished or saved. {remedy}.")

    idle = restarts - 1 - folder.last_progress(number, workers)
    if idle > Site.model_validate(folder.submission(number).options.site).max_idle_requeues:
        return give_up(f"it was interrupted {idle} times in a row")
    work()
    if not stop or variable("NODEID") or folder.marked(number, CANCELLED):
        return None
    # Once SLURM is ending the job it has made up its own mind: it requeues after preemption, and not after scancel.
    if scheduler.show("job", job, "JobState") != "RUNNING":
        return None
    if scheduler.show("job", job, "PreemptTime") == "None":
        if TIME_LIMIT_WARNING not in stop.signals:
            return None
        if folder.last_progress(number, workers) < restarts:  # The next run would have no more time than this one.
            return give_up("it reached its time limit")
    print("Requeueing, since the job is about to be ended.")
    scheduler.run("scontrol", "requeue", job)
    return None


def _work(root: Path, number: int, stage: str) -> None:
    stop = StopFlag()  # Before the slow imports, since until then a warning would kill us.
    from sweeplab.cluster.worker import Worker

    worker = Worker(root, number, stage, placement(), stop)
    requeueing(root, number, stage, f"{stage}/{variable('ARRAY_TASK_ID')}", stop, worker.run)


if __name__ == "__main__":
    _work(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])

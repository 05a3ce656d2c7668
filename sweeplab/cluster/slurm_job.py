"""What runs on each node of a SLURM job: a worker, and the decision whether to requeue it."""

import os
import sys
from pathlib import Path

from sweeplab.cluster.signals import TIME_LIMIT_WARNING, StopFlag


def _number(variable: str) -> int:
    return int(os.environ.get(f"SLURM_{variable}", 0))


def work(root: Path, number: int, stage: str, stop: StopFlag) -> None:
    from sweeplab.cluster import scheduler
    from sweeplab.cluster.placement import Placement, visible_gpus
    from sweeplab.cluster.site import Site
    from sweeplab.cluster.worker import Worker
    from sweeplab.sweep.folder import CANCELLED, Folder

    folder, index, nodes, address = Folder(root), _number("ARRAY_TASK_ID"), _number("JOB_NUM_NODES"), Placement.address
    # The plain id of an array's last task is also that of the whole array.
    job = f"{_number('ARRAY_JOB_ID')}_{index}" if _number("ARRAY_JOB_ID") else str(_number("JOB_ID"))
    if nodes > 1:  # A node's name need not resolve.
        first = scheduler.run("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()[0]
        address = scheduler.show("node", first, "NodeAddr")
    megabytes = _number("MEM_PER_NODE") or _number("MEM_PER_CPU") * _number("CPUS_ON_NODE")
    placement = Placement(index, _number("RESTART_COUNT"), _number("NODEID"), nodes, address, visible_gpus(), megabytes)
    worker = Worker(root, number, stage, placement, stop)

    def give_up(reason: str) -> None:
        remedy = "Save checkpoints, or choose a partition that lets a trial finish; then resume"
        folder.add_note(number, f"A job of {stage} gave up: {reason} with no trial finished or saved. {remedy}.")

    if (idle := worker.idle_requeues()) > Site.model_validate(folder.submission(number).options.site).max_idle_requeues:
        return give_up(f"it was interrupted {idle} times in a row")
    worker.run()
    if not stop or placement.node or folder.marked(number, CANCELLED):
        return None
    # Once SLURM is ending the job it has made up its own mind: it requeues after preemption, and not after scancel.
    if scheduler.show("job", job, "JobState") != "RUNNING":
        return None
    if scheduler.show("job", job, "PreemptTime") == "None":
        if TIME_LIMIT_WARNING not in stop.signals:
            return None
        if not worker.progressed:  # The next run would have no more time than this one.
            return give_up("it reached its time limit")
    print("Requeueing, since the job is about to be ended.")
    scheduler.run("scontrol", "requeue", job)
    return None


if __name__ == "__main__":
    # The handlers are set before the slow imports, since until then a warning would kill us.
    work(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3], StopFlag())

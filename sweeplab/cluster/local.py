"""The local backend: on this machine and in the foreground, one worker for each stage in turn."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import psutil

from sweeplab.cluster import attached
from sweeplab.cluster.demand import Demand, Layout, Say
from sweeplab.cluster.placement import Placement, visible_gpus
from sweeplab.cluster.signals import StopFlag, when_input_ends
from sweeplab.sweep.errors import BadInput
from sweeplab.sweep.folder import LAUNCHED, Folder
from sweeplab.sweep.settings import megabytes
from sweeplab.sweep.submission import Options, Submission, Work
from sweeplab.sweep.survey import LiveWorker

FOREGROUND = True


def all_gpus() -> tuple[str, ...]:
    if "CUDA_VISIBLE_DEVICES" in os.environ or not shutil.which("nvidia-smi"):
        return visible_gpus()
    listing = subprocess.run(
        ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True
    )
    return tuple(listing.stdout.split()) if listing.returncode == 0 else ()


def check_available() -> None:
    """It always is."""


def _place(demand: Demand, options: Options, say: Say) -> Work:
    memory = psutil.virtual_memory().total // 2**20
    resources = demand.resources(say, memory=memory)
    slots = len(os.sched_getaffinity(0)) // (resources.cpus_per_node * resources.nodes)
    if resources.memory:
        slots = min(slots, memory // (megabytes(resources.memory) * resources.nodes))
    slots = options.workers or max(1, slots)
    if needed := resources.whole_gpus * resources.nodes:
        if needed > (present := len(all_gpus())):
            problem = f"a trial needs {needed} GPUs, and this machine has {present}"
            raise BadInput(f"stages.{demand.name}: {problem}. Ask for fewer, or use --on slurm.")
        slots = min(slots, present // needed * resources.trials_per_gpu)
    return Work(count=demand.count, resources=resources, workers=1, slots=min(slots, demand.count))


def place(folder: Folder, demands: list[Demand], options: Options, say: Say) -> Layout:
    return Layout({demand.name: _place(demand, options, say) for demand in demands})


def scripts(folder: Folder, submission: Submission) -> dict[str, str]:
    return {}


def launch(folder: Folder, submission: Submission, tick: Callable[[], object]) -> None:
    for stage in submission.work:
        if not folder.called_off(submission.number):
            attached.run(folder, submission, stage, __name__, tick)


def live_workers(folder: Folder, submissions: list[Submission]) -> dict[int, list[LiveWorker]]:
    return {
        each.number: [
            LiveWorker(stage, 0, True) for stage in each.work if attached.is_alive(folder, each.number, stage)
        ]
        for each in submissions
        if not folder.marked(each.number, LAUNCHED)  # Here that is after the last worker's end.
    }


def cancel(workers: list[LiveWorker]) -> None:
    """They see the marker within a second, on whichever machine they are."""


def _work(root: str, number: str, stage: str) -> None:
    when_input_ends((stop := StopFlag()).set)
    from sweeplab.cluster.worker import Worker

    wants_gpus = Folder(root).submission(int(number)).stages[stage].resources.gpus
    Worker(Path(root), int(number), stage, Placement(gpus=all_gpus() if wants_gpus else ()), stop).run()


if __name__ == "__main__":
    _work(*sys.argv[1:])

"""The local backend: on this machine and in the foreground, one worker for each stage in turn."""

import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import psutil

from sweeplab.cluster.demand import Demand, Say
from sweeplab.cluster.placement import Placement, visible_gpus
from sweeplab.cluster.signals import StopFlag
from sweeplab.sweep.errors import BadInput
from sweeplab.sweep.folder import CANCELLED, DISK_FULL, LAUNCHED, Folder
from sweeplab.sweep.logs import worker_log
from sweeplab.sweep.publish import publish
from sweeplab.sweep.settings import megabytes
from sweeplab.sweep.submission import Options, Process, Submission, Work
from sweeplab.sweep.survey import LiveWorker

FOREGROUND = True


def _gpus() -> tuple[str, ...]:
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
        if needed > (present := len(_gpus())):
            problem = f"a trial needs {needed} GPUs, and this machine has {present}"
            raise BadInput(f"stages.{demand.name}: {problem}. Ask for fewer, or use --on slurm.")
        slots = min(slots, present // needed * resources.trials_per_gpu)
    return Work(count=demand.count, resources=resources, workers=1, slots=min(slots, demand.count))


def place(demands: list[Demand], options: Options, say: Say) -> dict[str, Work]:
    return {demand.name: _place(demand, options, say) for demand in demands}


def scripts(folder: Folder, submission: Submission) -> dict[str, str]:
    return {}


def _record(folder: Folder, submission: Submission, stage: str) -> Path:
    return worker_log(folder, submission.number, stage, 0).with_suffix(".json")


def _run_stage(folder: Folder, submission: Submission, stage: str, tick: Callable[[], object]) -> None:
    record = _record(folder, submission, stage)
    record.parent.mkdir(parents=True, exist_ok=True)
    path = os.pathsep.join(filter(None, [str(folder.code / submission.code), os.environ.get("PYTHONPATH")]))
    with record.with_suffix(".out").open("ab") as log:
        worker = subprocess.Popen(
            [sys.executable, "-u", "-m", __name__, str(folder.root), str(submission.number), stage],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=os.environ | {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"},
            start_new_session=True,  # Ctrl-C reaches only us, and we pass it on.
        )
    assert worker.stdin is not None
    exited = threading.Thread(target=worker.wait, daemon=True)
    try:
        publish(record, Process.of(worker.pid).model_dump_json())
        exited.start()
        while worker.returncode is None:
            tick()
            exited.join(0.25)
        if worker.returncode < 0:
            folder.add_note(submission.number, f"The worker of {stage} was killed by signal {-worker.returncode}.")
    finally:
        try:
            worker.stdin.close()
            worker.wait()
        finally:  # A second Ctrl-C does not wait for checkpoints.
            worker.kill()


def launch(folder: Folder, submission: Submission, tick: Callable[[], object]) -> None:
    for stage in submission.work:
        if not any(folder.marked(submission.number, marker) for marker in (CANCELLED, DISK_FULL)):
            _run_stage(folder, submission, stage, tick)


def live_workers(folder: Folder, submissions: list[Submission]) -> dict[int, list[LiveWorker]]:
    live: dict[int, list[LiveWorker]] = {}
    for submission in submissions:
        if folder.marked(submission.number, LAUNCHED):  # Here that is after the last worker's end.
            continue
        for stage in submission.work:
            if (record := _record(folder, submission, stage)).exists():
                process = Process.model_validate_json(record.read_bytes())
                if process.alive():
                    live.setdefault(submission.number, []).append(LiveWorker(stage, 0, True, str(process.pid)))
    return live


def cancel(workers: list[LiveWorker]) -> None:
    """They see the marker within a second, on whichever machine they are."""


def _work(root: str, number: str, stage: str) -> None:
    stop = StopFlag()

    def stop_when_input_ends() -> None:  # The command closes it on Ctrl-C, and so does its death.
        os.read(0, 1)
        stop.set()

    threading.Thread(target=stop_when_input_ends, daemon=True).start()
    from sweeplab.cluster.worker import Worker

    wants_gpus = Folder(root).submission(int(number)).stages[stage].resources.gpus
    Worker(Path(root), int(number), stage, Placement(gpus=_gpus() if wants_gpus else ()), stop).run()


if __name__ == "__main__":
    _work(*sys.argv[1:])

"""The local backend: on this machine and in the foreground, one worker for each stage in turn."""

import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from sweeplab.cluster.signals import StopFlag
from sweeplab.sweep.errors import BadInput
from sweeplab.sweep.folder import CANCELLED, LAUNCHED, Folder
from sweeplab.sweep.publish import publish
from sweeplab.sweep.status import LiveWorker
from sweeplab.sweep.submission import Options, Process, Stage, Submission, Work

FOREGROUND = True


def _gpus() -> tuple[str, ...]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return tuple(name for name in visible.split(",") if name and name != "-1")
    if not shutil.which("nvidia-smi"):
        return ()
    listing = subprocess.run(
        ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True
    )
    return tuple(listing.stdout.split()) if listing.returncode == 0 else ()


def place(stage: Stage, count: int, options: Options) -> Work:
    resources = stage.resources
    slots = options.workers or max(1, len(os.sched_getaffinity(0)) // (resources.cpus_per_node * resources.nodes))
    if needed := resources.gpus * resources.nodes:
        if needed > (present := len(_gpus())):
            raise BadInput(
                f"a trial needs {needed} GPUs, and this machine has {present}. Ask for fewer, or use --on slurm."
            )
        slots = min(slots, present // needed)
    return Work(count=count, workers=1, slots=min(slots, count))


def _record(folder: Folder, submission: Submission, stage: str) -> Path:
    return folder.of_submission(submission.number) / "workers" / f"{stage}.json"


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
    finally:
        try:
            worker.stdin.close()
            worker.wait()
        finally:  # A second Ctrl-C does not wait for checkpoints.
            worker.kill()


def launch(folder: Folder, submission: Submission, tick: Callable[[], object]) -> None:
    for stage in submission.work:
        if not folder.marked(submission.number, CANCELLED):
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
    from sweeplab.cluster.worker import Placement, Worker

    wants_gpus = Folder(root).submission(int(number)).stages[stage].resources.gpus
    Worker(Path(root), int(number), stage, Placement(gpus=_gpus() if wants_gpus else ()), stop).run()


if __name__ == "__main__":
    _work(*sys.argv[1:])

"""The SLURM backend: an array of workers for each stage, after its parent's."""

import contextlib
from collections.abc import Callable

from sweeplab.cluster import scheduler
from sweeplab.cluster.backend import NoAnswer, NotQueued
from sweeplab.cluster.slurm_sizing import place as place
from sweeplab.sweep.errors import BadInput
from sweeplab.sweep.folder import Folder
from sweeplab.sweep.submission import Submission
from sweeplab.sweep.survey import LiveWorker

FOREGROUND = False


def check_available() -> None:
    if not scheduler.installed():
        raise BadInput("--on slurm needs SLURM's sbatch and srun on PATH. Run this on a login node, or use --on local.")


def scripts(folder: Folder, submission: Submission) -> dict[str, str]:
    from sweeplab.cluster.slurm_script import Script

    return {
        name: Script(
            folder, submission, name, [*(f"JOB_OF_{s}" for s in work.waits_for), *work.waits_for_workers]
        ).text()
        for name, work in submission.work.items()
    }


def _queue(folder: Folder, submission: Submission, stage: str, after: list[str]) -> str:
    from sweeplab.cluster.slurm_script import Script

    try:
        return Script(folder, submission, stage, after).queue()
    except NoAnswer:
        with contextlib.suppress(NoAnswer):  # A slow controller queues the job after sbatch has given up.
            for job in scheduler.live_jobs([submission.job_name(stage)]):
                return job.id
        raise


def launch(folder: Folder, submission: Submission, tick: Callable[[], object]) -> None:
    queued: dict[str, str] = {}
    for name, work in submission.work.items():
        try:
            after = [queued[stage] for stage in work.waits_for] + work.waits_for_workers
            queued[name] = _queue(folder, submission, name, after)
        except NoAnswer as error:
            left = ", ".join(f"{w.count:,} of {stage}" for stage, w in submission.work.items() if stage not in queued)
            folder.add_note(
                submission.number, problem := f"SLURM did not take {name}: {error}. Left to submit: {left}."
            )
            raise NotQueued(f"{problem} When it can take more, run: sweeplab resume {folder.argument}") from None


def live_workers(folder: Folder, submissions: list[Submission]) -> dict[int, list[LiveWorker]]:
    stages = {each.job_name(stage): (each.number, stage) for each in submissions for stage in each.work}
    live: dict[int, list[LiveWorker]] = {}
    for job in scheduler.live_jobs(stages):
        number, stage = stages[job.name]
        live.setdefault(number, []).append(LiveWorker(stage, job.task, job.running, job.id, job.reason))
    return live


def cancel(workers: list[LiveWorker]) -> None:
    # Later jobs first, or the end of a stage would let the next one start.
    if jobs := sorted({worker.name for worker in workers}, key=int, reverse=True):
        scheduler.run("scancel", *jobs)

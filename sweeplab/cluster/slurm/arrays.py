"""The SLURM backend: an array of workers for each stage, after its parent's."""

from collections.abc import Callable, Container

from sweeplab.cluster.backend import NoAnswer, NotQueued
from sweeplab.cluster.slurm import scheduler
from sweeplab.cluster.slurm.sizing import place as place
from sweeplab.sweep.errors import BadInput
from sweeplab.sweep.folder import Folder
from sweeplab.sweep.submission import Submission
from sweeplab.sweep.survey import LiveWorker

FOREGROUND = False


def check_available() -> None:
    if not scheduler.installed():
        raise BadInput("This needs SLURM's sbatch and srun on PATH. Run this on a login node, or use --on local.")


def scripts(folder: Folder, submission: Submission) -> dict[str, str]:
    from sweeplab.cluster.slurm.script import Script

    return {
        name: Script(
            folder, submission, name, [*(f"JOB_OF_{s}" for s in work.waits_for), *work.waits_for_workers]
        ).text()
        for name, work in submission.work.items()
    }


def not_queued(folder: Folder, submission: Submission, name: str, error: NoAnswer, queued: Container[str]) -> NotQueued:
    left = ", ".join(f"{work.count:,} of {stage}" for stage, work in submission.work.items() if stage not in queued)
    folder.add_note(submission.number, problem := f"SLURM did not take {name}: {error}. Left to submit: {left}.")
    return NotQueued(f"{problem} When it can take more, run: sweeplab resume {folder.argument}")


def launch(folder: Folder, submission: Submission, tick: Callable[[], object]) -> None:
    from sweeplab.cluster.slurm.script import Script

    queued: dict[str, str] = {}
    for name, work in submission.work.items():
        try:
            after = [queued[stage] for stage in work.waits_for] + work.waits_for_workers
            queued[name] = Script(folder, submission, name, after).queue()
        except NoAnswer as error:
            raise not_queued(folder, submission, name, error, queued) from None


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

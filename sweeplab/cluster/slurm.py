"""The SLURM backend: through submitit, an array of workers for each stage, after its parent's."""

import contextlib
import math
import os
import shlex
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sweeplab.cluster import scheduler
from sweeplab.cluster.backend import NoAnswer
from sweeplab.cluster.signals import StopFlag
from sweeplab.cluster.site import Site
from sweeplab.sweep.errors import BadInput
from sweeplab.sweep.folder import CANCELLED, Folder
from sweeplab.sweep.settings import megabytes, seconds
from sweeplab.sweep.status import LiveWorker
from sweeplab.sweep.submission import Options, Stage, Submission, Work

FOREGROUND = False

WORTH_A_JOB_SECONDS = 600  # Shorter trials are packed until a worker has about this much to do.
WARNING_SECONDS = 90  # Before the time limit. SLURM may send it up to a minute earlier still.
MARGIN_MINUTES = 5  # For that warning, and for starting up.


def flags(stage: Stage, work: Work, site: Site) -> dict[str, Any]:
    """What one worker asks of sbatch."""
    resources = stage.resources
    wanted: dict[str, Any] = {
        "nodes": resources.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": resources.cpus_per_node,
        "requeue": True,
        "time": work.minutes,
        **site.model_dump(include={"partition", "account", "qos", "constraint"}),
    }
    if resources.gpus:
        parts = ["gpu" if site.gpu_flag == "gres" else None, site.gpu_type, str(resources.gpus)]
        wanted[site.gpu_flag] = ":".join(filter(None, parts))
    if resources.memory:
        shares = resources.cpus_per_node if site.memory_flag == "mem-per-cpu" else 1
        wanted[site.memory_flag] = f"{math.ceil(megabytes(resources.memory) / shares)}M"
    extra = {flag: value for flag, value in site.sbatch.items() if value is not False}
    return extra | {flag: value for flag, value in wanted.items() if value is not None}


def _sized(stage: Stage, count: int, options: Options, site: Site) -> Work:
    allowed = seconds(stage.resources.time) if stage.resources.time else None
    expected = min(filter(None, [allowed, stage.typical_seconds]), default=WORTH_A_JOB_SECONDS)
    workers = min(count, options.workers or min(site.max_workers, math.ceil(count * expected / WORTH_A_JOB_SECONDS)))
    if allowed is None:
        return Work(count=count, workers=workers, slots=1)
    needed = math.ceil(math.ceil(count / workers) * allowed / 60) + MARGIN_MINUTES
    longest = math.ceil(seconds(site.max_time) / 60) if site.max_time else scheduler.partition_minutes(site.partition)
    return Work(count=count, workers=workers, slots=1, minutes=min(needed, longest or needed))


def place(stage: Stage, count: int, options: Options) -> Work:
    if not (shutil.which("sbatch") and shutil.which("srun")):
        raise BadInput("--on slurm needs SLURM's sbatch and srun on PATH. Run this on a login node, or use --on local.")
    site = Site.model_validate(options.site)
    try:
        work = _sized(stage, count, options, site)
        asked = flags(stage, work, site) | ({"array": f"0-{work.workers - 1}"} if work.workers > 1 else {})
        words = [f"--{flag}" if value is True else f"--{flag}={value}" for flag, value in asked.items()]
        scheduler.run("sbatch", "--test-only", *words, "--wrap=true", flags=asked)
    except NoAnswer as error:
        remedy = "Check that SLURM is up, then the resources, --workers and the site file; or use --on local"
        raise BadInput(f"SLURM would not take this stage: {error}. {remedy}.") from None
    return work


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """submitit has no other way to be told what sbatch should see."""
    hidden = {name: os.environ.pop(name) for name in os.environ.keys() - variables.keys()}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _queue(folder: Folder, submission: Submission, name: str, after: list[str]) -> str:
    """Queue one stage's workers, and return the id of their job."""
    import submitit

    stage, work, site = (submission.stages[name], submission.work[name], Site.model_validate(submission.options.site))
    asked = flags(stage, work, site)
    code = shlex.quote(str(folder.code / submission.code))
    executor = submitit.SlurmExecutor(folder.of_submission(submission.number) / "workers")
    executor.update_parameters(
        job_name=submission.job_name(name),
        # afterany, since one failed parent must not hold back the children of the others.
        dependency=":".join(["afterany", *after]) if after else None,
        additional_parameters=asked,
        array_parallelism=work.workers,
        signal_delay_s=WARNING_SECONDS,
        stderr_to_stdout=True,
        setup=[*site.setup, f"export PYTHONSAFEPATH=1 PYTHONPATH={code}${{PYTHONPATH:+:$PYTHONPATH}}"],
        srun_args=["--kill-on-bad-exit=1", "--export=ALL", f"--cpus-per-task={stage.resources.cpus_per_node}"],
        **dict.fromkeys(["time", "wckey"]),  # submitit would send its own defaults.
    )
    with _environment(scheduler.environment(asked)), executor.batch():
        jobs = [executor.submit(run_worker, folder.root, submission.number, name, i) for i in range(work.workers)]
    return jobs[0].job_id.partition("_")[0]


def launch(folder: Folder, submission: Submission, tick: Callable[[], object]) -> None:
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    queued: dict[str, str] = {}
    for name, work in submission.work.items():
        try:
            after = [queued[stage] for stage in work.waits_for] + work.waits_for_workers
            queued[name] = _queue(folder, submission, name, after)
        except (FailedJobError, FailedSubmissionError) as error:
            # The marker also stops a job that sbatch queued although it timed out.
            folder.mark(submission.number, CANCELLED)
            with contextlib.suppress(NoAnswer):
                cancel(live_workers(folder, [submission]).get(submission.number, []))
            said = "; ".join(str(error).strip().splitlines())
            remedy = f"This submission was cancelled. Remove the cause, then run: sweeplab resume {folder.argument}"
            raise BadInput(f"SLURM did not take stage {name!r}: {said}. {remedy}") from None


def live_workers(folder: Folder, submissions: list[Submission]) -> dict[int, list[LiveWorker]]:
    stages = {each.job_name(stage): (each.number, stage) for each in submissions for stage in each.work}
    live: dict[int, list[LiveWorker]] = {}
    for job in scheduler.live_jobs(stages):
        number, stage = stages[job.name]
        live.setdefault(number, []).append(LiveWorker(stage, job.task, job.running, job.id))
    return live


def cancel(workers: list[LiveWorker]) -> None:
    # Later jobs first, or the end of a stage would let the next one start.
    if jobs := sorted({worker.name for worker in workers}, key=int, reverse=True):
        scheduler.run("scancel", *jobs)


def run_worker(root: Path, submission: int, stage: str, index: int) -> None:
    """What submitit calls on each node of a job."""
    stop = StopFlag()  # In place of submitit's handlers, which ignore SIGTERM and requeue without our ranks.
    import submitit

    from sweeplab.cluster.worker import Placement, Worker

    job = submitit.JobEnvironment()
    address = scheduler.node_address(job.hostnames[0]) if job.num_nodes > 1 else Placement.address
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    if Worker(root, submission, stage, Placement(index, restarts, job.node, job.num_nodes, address), stop).run():
        print("The time limit is near, and there is work left: requeueing.")
        scheduler.run("scontrol", "requeue", job.job_id)

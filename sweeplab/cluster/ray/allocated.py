"""The Ray backend on SLURM: a Ray cluster, with its driver, inside one job of several nodes."""

import math
from collections.abc import Callable

from sweeplab.cluster.backend import NoAnswer
from sweeplab.cluster.demand import Demand, Layout, Say
from sweeplab.cluster.ray import RAY, bundles, runs
from sweeplab.cluster.slurm import scheduler
from sweeplab.cluster.slurm.arrays import cancel as cancel
from sweeplab.cluster.slurm.arrays import check_available as check_available
from sweeplab.cluster.slurm.arrays import not_queued
from sweeplab.cluster.slurm.sizing import Sizing, refusing
from sweeplab.sweep.folder import Folder
from sweeplab.sweep.settings import as_memory, megabytes
from sweeplab.sweep.submission import Options, Submission, Work
from sweeplab.sweep.survey import LiveWorker
from sweeplab.sweep.sweep_file import Resources

FOREGROUND = False
NODES = 2
RAY_MEGABYTES = 2048  # For Ray itself, on each node.
CPU_MEGABYTES = 2048  # For trials that ask for no memory, since a site's default would not cover Ray.
_MODULE = "sweeplab.cluster.ray.job"


def _allocation(sizing: Sizing, needs: list[tuple[int, Resources]], most: int | None) -> Resources:
    """Nodes that are large enough for each stage's share of trials. `needs` has their counts and resources."""
    nodes = max(sizing.site.ray_nodes or min(NODES, sizing.limits.nodes or NODES), *(need.nodes for _, need in needs))
    cpus = gpus = memory = 0
    for count, need in needs:
        teams = nodes // need.nodes
        each = min(math.ceil(most / teams) if most else sizing.slots(need), math.ceil(count / teams))
        cpus, gpus = max(cpus, each * need.cpus_per_node), max(gpus, need.gpus_for(each))
        memory = max(memory, each * (megabytes(need.memory) if need.memory else CPU_MEGABYTES * need.cpus_per_node))
    memory = min(memory + RAY_MEGABYTES, sizing.megabytes or memory + RAY_MEGABYTES)
    site_decides = not any(need.memory for _, need in needs) and any(f.startswith("mem") for f in sizing.site.sbatch)
    return Resources(nodes=nodes, cpus=cpus, gpus=gpus, memory=None if site_decides else as_memory(memory))


def offered(cpus: int, gpus: float, memory: int | None) -> bundles.Amounts:
    """To trials, by a node that has so many megabytes."""
    return {"CPU": cpus, "GPU": gpus, "memory": max(0, (memory or 0) - RAY_MEGABYTES) * 2**20}


def place(folder: Folder, demands: list[Demand], options: Options, say: Say) -> Layout:
    with refusing("SLURM would not take the job for Ray"):
        sizing = Sizing(options, say)
        needs = {demand.name: (demand.count, sizing.resources(demand)) for demand in demands}
        shape = _allocation(sizing, list(needs.values()), options.workers)
        node = offered(shape.cpus_per_node, shape.gpus, megabytes(shape.memory) if shape.memory else None)
        works = {name: bundles.work(name, *need, [node] * shape.nodes, options.workers) for name, need in needs.items()}
        allocation = Work(count=sum(demand.count for demand in demands), resources=shape, workers=1, slots=1)
        for work in (allocation, *works.values()):
            sizing.set_time_limit(work)
        if all(work.minutes for work in works.values()):  # The stages run in turn.
            needed = sum(work.minutes or 0 for work in works.values())
            allocation.minutes = min(needed, sizing.minutes or needed)
        sizing.check(allocation)
    return Layout(works, allocation)


def _after(submission: Submission) -> list[str]:
    return sorted({job for work in submission.work.values() for job in work.waits_for_workers})


def scripts(folder: Folder, submission: Submission) -> dict[str, str]:
    from sweeplab.cluster.slurm.script import Script

    return {"Ray": Script(folder, submission, RAY, _after(submission), _MODULE).text()} if submission.work else {}


def launch(folder: Folder, submission: Submission, tick: Callable[[], object]) -> None:
    from sweeplab.cluster.slurm.script import Script

    try:
        Script(folder, submission, RAY, _after(submission), _MODULE).queue()
    except NoAnswer as error:
        raise not_queued(folder, submission, "the job for Ray", error, ()) from None


def live_workers(folder: Folder, submissions: list[Submission]) -> dict[int, list[LiveWorker]]:
    by_name, live = {submission.job_name(RAY): submission for submission in submissions}, {}
    for job in scheduler.live_jobs(by_name):
        workers = runs.live_workers(folder, by_name[job.name], hosted=True, name=job.id)
        if not job.running:  # One job waits, so one worker gives the reason.
            workers = [each._replace(running=False, reason=job.reason * (each is workers[0])) for each in workers]
        live[by_name[job.name].number] = workers
    return live

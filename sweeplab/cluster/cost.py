"""What a plan would cost, as `sweeplab plan` shows it."""

from dataclasses import dataclass

from sweeplab.cluster.backend import backend
from sweeplab.cluster.planning import Plan
from sweeplab.sweep.settings import seconds
from sweeplab.sweep.status import count


@dataclass(frozen=True)
class StageCost:
    trials: int
    reused: int
    under_way: int
    new: int
    jobs: int = 0
    at_once: int = 0
    cpu_hours: float | None = 0
    gpu_hours: float | None = 0
    hours_from: str | None = None  # "measured", "limit" (resources.time) or "typical" (what the job declares).


@dataclass(frozen=True)
class Cost:
    stages: dict[str, StageCost]
    scripts: dict[str, str]  # What sbatch would be handed, by stage.
    notes: list[str]


def _stage_cost(plan: Plan, name: str) -> StageCost:
    counts, work = count(plan.survey, name), plan.submission.work.get(name)
    known = counts.total, counts.done, counts.running + counts.queued
    if work is None:
        return StageCost(*known, new=0)
    resources, demand = work.resources, plan.demands[name]
    estimates = {
        "measured": demand.measured_seconds,
        "limit": seconds(resources.time) if resources.time else None,
        "typical": demand.stage.typical_seconds,
    }
    source, each = next(((source, each) for source, each in estimates.items() if each), (None, None))
    node_hours = each and work.count * each * resources.nodes / 3600
    cpu_hours = node_hours and node_hours * resources.cpus_per_node
    gpu_hours = resources.gpus and node_hours and node_hours * resources.gpus_for(work.slots) / work.slots
    jobs = 1 if plan.submission.allocation else work.workers
    return StageCost(*known, work.count, jobs, work.at_once, cpu_hours, gpu_hours, source)


def cost(plan: Plan) -> Cost:
    scripts = backend(plan.request.options.backend).scripts(plan.survey.ledger.folder, plan.submission)
    return Cost({name: _stage_cost(plan, name) for name in plan.submission.stages}, scripts, plan.notes)

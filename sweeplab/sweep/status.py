"""What `status` says of a sweep: counts, causes, waits and the time left."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from sweeplab.sweep.checkpoints import latest
from sweeplab.sweep.folder import CANCELLED, DISK_FULL, HALTED
from sweeplab.sweep.logs import last_words
from sweeplab.sweep.survey import Survey

STATES = ("done", "failed", "running", "queued", "blocked", "todo")


@dataclass(frozen=True)
class Counts:
    total: int = 0
    done: int = 0
    failed: int = 0
    running: int = 0
    queued: int = 0
    blocked: int = 0
    todo: int = 0

    def __getitem__(self, state: str) -> Any:
        return getattr(self, state)

    @property
    def finished(self) -> bool:
        return self.done == self.total

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Cause:
    """The failed trials of a stage that share a kind of error. `error` is that of `example`."""

    stage: str
    error: str
    trials: int
    example: str


@dataclass(frozen=True)
class Wait:
    """The jobs of a stage that the scheduler holds back for one reason."""

    stage: str
    reason: str
    jobs: int


@dataclass(frozen=True)
class Running:
    """A running trial, with the step and loss that it logged a moment ago."""

    stage: str
    trial: str
    step: float | None = None
    loss: float | None = None


@dataclass(frozen=True)
class Status(Counts):
    stages: dict[str, Counts] = field(default_factory=dict)
    failures: list[Cause] = field(default_factory=list)
    trials: list[Running] = field(default_factory=list)
    waits: list[Wait] = field(default_factory=list)
    seconds_left: dict[str, float] = field(default_factory=dict)  # By stage, without time spent in the queue.
    notes: list[str] = field(default_factory=list)


def count(survey: Survey, stage: str | None = None) -> Counts:
    """Of one stage, or of the whole sweep, where a trial that is in two stages counts once."""
    if stage is None:
        total, states = survey.total, Counter(survey.unfinished.values())
    else:
        total, states = len(survey.ids(stage)), Counter(filter(None, map(survey.unfinished.get, survey.ids(stage))))
    return Counts(total, total - states.total(), **states)


def _causes(survey: Survey, stage: str) -> list[Cause]:
    failures, kinds = survey.ledger.failures, dict[str, list[str]]()
    for trial in survey.in_state("failed", stage) if failures else ():
        kinds.setdefault(failures[trial].kind, []).append(trial)
    return [Cause(stage, failures[trials[0]].cause, len(trials), trials[0]) for trials in kinds.values()]


def _seconds_left(survey: Survey, stage: str, counts: Counts) -> float | None:
    """By the length of the stage's finished trials, or else by the pace of its checkpoints."""
    if not counts.running + counts.queued:
        return None
    begun = survey.checkpoints(stage)
    progress = sum(checkpoint.progress or 0 for checkpoint in begun)
    each = survey.ledger.mean_seconds(survey.ids(stage))
    if each is None and progress:
        each = sum(checkpoint.seconds for checkpoint in begun if checkpoint.progress) / progress
    planned = next((s.work[stage].at_once for s in reversed(survey.submissions) if stage in s.work), 1)
    return each and each * (counts.running + counts.queued - progress) / (counts.running or min(planned, counts.queued))


def _stops(survey: Survey) -> Iterator[str]:
    """Why trials that were submitted are neither finished nor under way."""
    folder = survey.ledger.folder
    owners = {survey.owners.get(trial) for trial, state in survey.unfinished.items() if state == "todo"}
    for number, stage in sorted(filter(None, owners)):
        if folder.marked(number, DISK_FULL):
            yield f"The disk of {folder.root} filled up, or its quota did. Make room, then resume."
        elif folder.marked(number, CANCELLED):
            yield f"Submission {number} was cancelled."
        elif not folder.marked(number, HALTED.format(stage=stage)):
            alive = {worker.worker for worker in survey.activities[number].workers if worker.stage == stage}
            kinds = {re.sub(r"\d+", "0", line): line for line in last_words(folder, number, stage, but=alive)}
            yield from (f"A worker of {stage} ended with: {line}" for line in kinds.values())


def status(survey: Survey) -> Status:
    stages = {stage: count(survey, stage) for stage in survey.stages}
    workers = [worker for activity in survey.activities.values() for worker in activity.workers]
    waits = Counter((worker.stage, worker.reason) for worker in workers if worker.reason and not worker.running)
    left = {stage: _seconds_left(survey, stage, counts) for stage, counts in stages.items()}
    newest = [each.number for each in survey.submissions if each.work][-1:]
    concerned = sorted({*newest, *(number for number, _ in set(survey.owners.values()))})
    early = survey.ledger.stopped_early
    stopped = {stage: len(early.intersection(survey.ids(stage))) for stage in (stages if early else ())}
    notes = [
        *(f"Trials counted as queued may not be: {doubt}" for doubt in survey.doubts),
        *(f"{damage}. Resume to redo the trials that go with it." for damage in survey.ledger.damaged.values()),
        *(note for number in concerned for note in survey.ledger.folder.notes(number)),
        *_stops(survey),
        *(f"Of the done trials of {stage}, ASHA stopped {n:,} early." for stage, n in stopped.items() if n),
    ]
    return Status(
        **count(survey).as_dict(),
        stages=stages,
        failures=sorted((cause for stage in stages for cause in _causes(survey, stage)), key=lambda c: -c.trials),
        trials=[
            Running(stage, trial, **latest(survey.ledger.folder, trial))
            for stage, counts in stages.items()
            for trial in (survey.in_state("running", stage) if counts.running else ())
        ],
        waits=[Wait(*key, jobs) for key, jobs in waits.items()],
        seconds_left={stage: seconds for stage, seconds in left.items() if seconds is not None},
        notes=list(dict.fromkeys(notes)),
    )

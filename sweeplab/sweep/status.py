"""The state of every trial, derived from the folder and from which workers are alive. Never stored."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from sweeplab.sweep.checkpoints import sealed
from sweeplab.sweep.claims import Claim, Claims
from sweeplab.sweep.folder import Folder
from sweeplab.sweep.ledger import Ledger
from sweeplab.sweep.submission import Submission

STATES = ("done", "failed", "running", "queued", "blocked", "todo")
UNDER_WAY = ("running", "queued")
NOBODY = -1  # The worker of trials that are not claimed yet.


class Lineage(NamedTuple):
    """The ids of a stage's trials, and of the parent of each."""

    ids: list[str]
    parents: list[str | None]


class LiveWorker(NamedTuple):
    stage: str
    worker: int
    running: bool  # Otherwise it waits for its turn.
    name: str  # What its backend calls it.


@dataclass
class Activity:
    """What is still alive of one submission."""

    workers: list[LiveWorker] = field(default_factory=list)
    launching: bool = False  # The submitting command may still start workers.
    unknown: str | None = None  # Why there is no answer. Unknown is not dead.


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
    """The failed trials of a stage that share an error."""

    stage: str
    error: str
    trials: int
    example: str


@dataclass(frozen=True)
class Status(Counts):
    stages: dict[str, Counts] = field(default_factory=dict)
    failures: list[Cause] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Survey:
    """The states of the trials of some stages, which must come parents first."""

    def __init__(
        self, ledger: Ledger, submissions: list[Submission], activities: dict[int, Activity], stages: dict[str, Lineage]
    ) -> None:
        self.ledger, self.submissions, self.activities, self._stages = ledger, submissions, activities, stages
        self.unfinished = {t: "todo" for ids, _ in stages.values() for t in ids if t not in ledger.done}
        self.owners: dict[str, tuple[Submission, str]] = {}  # The last submission to list a trial, and its stage.
        self.doubts: list[str] = []
        parents = {
            trial: parent
            for ids, parent_ids in stages.values()
            for trial, parent in zip(ids, parent_ids, strict=True)
            if parent in self.unfinished and trial in self.unfinished
        }
        for submission in reversed(submissions):
            for stage in submission.work:
                if len(self.owners) < len(self.unfinished):
                    self._read_work(ledger.folder, submission, stage, parents)
        for trial, parent in parents.items():
            if (above := self.unfinished[parent]) not in UNDER_WAY:
                self.unfinished[trial] = "todo" if above == "todo" else "blocked"

    def _read_work(self, folder: Folder, submission: Submission, stage: str, waiting: dict[str, str]) -> None:
        work, activity = submission.work[stage], self.activities[submission.number]
        ids = folder.trial_ids(work.trials)
        workers = {worker.worker: worker for worker in activity.workers if worker.stage == stage}
        unsure = activity.launching or bool(activity.unknown)  # There may be workers that we have not heard of.
        claims = Claims(folder, submission.number, stage)
        free_slots = {index: work.slots for index, worker in workers.items() if worker.running}
        for claim in [*(claims.read() if workers else ()), Claim(NOBODY, claims.end, len(ids))]:
            alive = unsure or (bool(workers) if claim.worker == NOBODY else claim.worker in workers)
            for trial in ids[claim.start : claim.stop]:
                if trial not in self.unfinished or trial in self.owners:
                    continue
                self.owners[trial] = submission, stage
                if (failure := self.ledger.failures.get(trial)) and failure.submission >= submission.number:
                    self.unfinished[trial] = "failed"
                elif free_slots.get(claim.worker) and trial not in waiting:  # A worker goes in order.
                    free_slots[claim.worker] -= 1
                    self.unfinished[trial] = "running"
                elif alive:
                    self.unfinished[trial] = "queued"
                    if activity.unknown and activity.unknown not in self.doubts:
                        self.doubts.append(activity.unknown)

    def ids(self, stage: str) -> list[str]:
        return self._stages[stage].ids

    def under_way(self) -> bool:
        return any(state in UNDER_WAY for state in self.unfinished.values())

    def in_state(self, state: str, stage: str) -> Iterator[str]:
        return (trial for trial in self.ids(stage) if self.unfinished.get(trial, "done") == state)

    def progress(self, stage: str) -> float:
        """The trials' worth of work that the stage's running trials have in their checkpoints."""
        newest = (next(sealed(self.ledger.folder, trial), None) for trial in self.in_state("running", stage))
        return sum(checkpoint.progress or 0 for checkpoint in newest if checkpoint)

    def _causes(self, stage: str) -> list[Cause]:
        groups: dict[str, list[str]] = {}
        for trial in self.in_state("failed", stage) if self.ledger.failures else ():
            groups.setdefault(self.ledger.failures[trial].cause, []).append(trial)
        return [Cause(stage, error, len(trials), trials[0]) for error, trials in groups.items()]

    def _counts(self, ids: list[str]) -> dict[str, int]:
        states = Counter(filter(None, map(self.unfinished.get, ids)))
        return {"total": len(ids), "done": len(ids) - states.total(), **states}

    def status(self) -> Status:
        distinct = list({trial for stage in self._stages for trial in self.ids(stage)})
        causes = [cause for stage in self._stages for cause in self._causes(stage)]
        return Status(
            **self._counts(distinct),
            stages={stage: Counts(**self._counts(self.ids(stage))) for stage in self._stages},
            failures=sorted(causes, key=lambda cause: -cause.trials),
            notes=[f"Trials counted as queued may not be: {doubt}" for doubt in self.doubts]
            + [f"{damage}. Results that only it held count as missing." for damage in self.ledger.damaged],
        )

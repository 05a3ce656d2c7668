"""The state of every trial, derived from the folder and from which workers are alive. Never stored."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import pyarrow as pa

from sweeplab.sweep.checkpoints import Checkpoint, sealed
from sweeplab.sweep.claims import Claim, Claims
from sweeplab.sweep.ledger import Ledger
from sweeplab.sweep.submission import Submission

UNDER_WAY = ("running", "queued")
NOBODY = -1  # The worker of trials that are not claimed yet.


class Lineage(NamedTuple):
    """The ids of a stage's trials, and of the parent of each."""

    ids: list[str]
    parents: list[str | None]

    @classmethod
    def of(cls, trials: pa.Table) -> Self:
        return cls(trials["trial_id"].to_pylist(), trials["trial_parent"].to_pylist())


class LiveWorker(NamedTuple):
    stage: str
    worker: int
    running: bool  # Otherwise it waits for its turn.
    name: str = ""  # What its scheduler calls it.
    reason: str = ""  # Why it waits.


@dataclass
class Activity:
    """What is still alive of one submission."""

    workers: list[LiveWorker] = field(default_factory=list)
    launching: bool = False  # The submitting command may still start workers.
    unknown: str | None = None  # Why there is no answer. Unknown is not dead.


class Survey:
    """The states of the trials of some stages, which must come parents first."""

    def __init__(
        self, ledger: Ledger, submissions: list[Submission], activities: dict[int, Activity], stages: dict[str, Lineage]
    ) -> None:
        self.ledger, self.submissions, self.activities, self.stages = ledger, submissions, activities, stages
        self.unfinished = {t: "todo" for ids, _ in stages.values() for t in ids if t not in ledger.done}
        self.owners: dict[str, tuple[int, str]] = {}  # The last submission to list a trial, and its stage there.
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
                    self._read_work(submission, stage, parents)
        for trial, parent in parents.items():
            if (above := self.unfinished[parent]) not in UNDER_WAY:
                self.unfinished[trial] = "todo" if above == "todo" else "blocked"

    def _read_work(self, submission: Submission, stage: str, waiting: dict[str, str]) -> None:
        work, activity, owner = submission.work[stage], self.activities[submission.number], (submission.number, stage)
        ids = self.ledger.folder.trial_ids(work.trials)
        workers = {worker.worker: worker for worker in activity.workers if worker.stage == stage}
        unsure = activity.launching or bool(activity.unknown)  # There may be workers that we have not heard of.
        claims = Claims(self.ledger.folder, *owner)
        free_slots = {index: work.slots for index, worker in workers.items() if worker.running}
        for claim in [*(claims.read() if workers else ()), Claim(NOBODY, claims.end, len(ids))]:
            alive = unsure or (bool(workers) if claim.worker == NOBODY else claim.worker in workers)
            for trial in ids[claim.start : claim.stop]:
                if trial not in self.unfinished or trial in self.owners:
                    continue
                self.owners[trial] = owner
                if (failure := self.ledger.failures.get(trial)) and failure.submission >= submission.number:
                    self.unfinished[trial] = "failed"
                elif free_slots.get(claim.worker) and trial not in waiting:  # A worker goes in order.
                    free_slots[claim.worker] -= 1
                    self.unfinished[trial] = "running"
                elif alive:
                    self.unfinished[trial] = "queued"
                    if activity.unknown and activity.unknown not in self.doubts:
                        self.doubts.append(activity.unknown)

    @functools.cached_property
    def total(self) -> int:
        """The number of distinct trials."""
        lists = [lineage.ids for lineage in self.stages.values()]
        return len(lists[0]) if len(lists) == 1 else len(set().union(*lists))

    def ids(self, stage: str) -> list[str]:
        return self.stages[stage].ids

    def under_way(self) -> bool:
        return any(state in UNDER_WAY for state in self.unfinished.values())

    def in_state(self, state: str, stage: str) -> Iterator[str]:
        return (trial for trial in self.ids(stage) if self.unfinished.get(trial, "done") == state)

    def checkpoints(self, stage: str) -> list[Checkpoint]:
        """The newest checkpoint of each running trial that has one."""
        newest = (next(sealed(self.ledger.folder, trial), None) for trial in self.in_state("running", stage))
        return list(filter(None, newest))

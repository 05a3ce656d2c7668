"""Stopping a stage whose trials all have the same bug, without stopping one that merely has a bad corner.

A few trials from all over the grid go first. Only if every one of them fails, and in the same way, is the
stage halted: counting errors as they come would give up on good trials that are slower than the bad ones.
"""

import itertools
import random

from sweeplab.sweep.folder import HALTED
from sweeplab.sweep.ledger import Ledger, Outcome
from sweeplab.sweep.submission import Submission

SCOUTS = 8


def scouts_first(positions: list[int], ids: list[str], ledger: Ledger) -> list[int]:
    """Reorder positions in `ids`, to start with a trial for each kind of earlier failure and then a random few."""
    failed = [position for position in positions if ids[position] in ledger.failures] if ledger.failures else []
    by_kind = {ledger.failures[ids[position]].kind: position for position in failed}
    untried = [p for p in positions if ids[p] not in ledger.failures] if failed else positions
    draw = random.Random(len(failed)).sample
    candidates = [*by_kind.values()][: SCOUTS // 2] + [
        position for some in (untried, failed) for position in draw(some, min(SCOUTS, len(some)))
    ]
    scouts = set([*dict.fromkeys(candidates)][:SCOUTS])
    return sorted(scouts) + [position for position in positions if position not in scouts]


class Scouts:
    """One worker's watch on them."""

    def __init__(self, ledger: Ledger, submission: Submission, stage: str) -> None:
        self._ledger, self._number, self._stage, self._work = ledger, submission.number, stage, submission.work[stage]
        batches = ledger.folder.trials(self._work.trials, ["trial_id", "trial_parent"]).to_batches(1024)
        pairs = (pair for batch in batches for pair in zip(*batch.to_pydict().values(), strict=True))
        runnable = (trial for trial, parent in pairs if parent is None or parent in ledger.done)
        self._ids = list(itertools.islice(runnable, self._work.scouts))

    def concerns(self, outcome: Outcome) -> bool:
        """Whether this outcome could halt the stage, and so should be published at once."""
        if not outcome.error:
            self._ids = []
        return outcome.trial in self._ids

    def judge(self) -> None:
        """Halt the stage, if what has been published calls for it."""
        ledger, folder = self._ledger.refresh(), self._ledger.folder
        failures = [f for f in map(ledger.failures.get, self._ids) if f and f.submission == self._number]
        if len(failures) < self._work.scouts or len({failure.kind for failure in failures}) > 1:
            return
        if not any(trial in ledger.done for trial in folder.trial_ids(self._work.trials)):
            what = f"{self._stage} was stopped, since {len(failures)} trials from all over its grid failed alike"
            folder.add_note(self._number, f"{what}. Fix the cause and resume, or submit it with keep_going = true.")
            folder.mark(self._number, HALTED.format(stage=self._stage))

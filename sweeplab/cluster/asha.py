"""Asynchronous successive halving, by Ray Tune's rule, with its history in the sweep folder."""

import math
import secrets
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sweeplab.sweep.folder import Folder, listed
from sweeplab.sweep.ledger import Outcome
from sweeplab.sweep.publish import Damaged, parquet_bytes, publish, read_parquet
from sweeplab.sweep.submission import Submission


class Verdict(NamedTuple):
    trial_id: str
    rung: int
    value: float
    goes_on: bool


class Judge:
    """One worker's. It knows its own verdicts at once, and those of the others when they have published them."""

    def __init__(self, folder: Folder, submission: Submission, stage: str) -> None:
        asha = submission.stages[stage].asha
        assert asha is not None
        self._folder, self._number, self._stage, self._asha = folder, submission.number, stage, asha
        self._rivals = set(folder.trial_ids(submission.stages[stage].trials))
        self._rungs: dict[int, dict[str, Verdict]] = {}
        self._read: set[str] = set()
        self._unpublished: list[Verdict] = []

    def _catch_up(self) -> None:
        for name in sorted(set(listed(self._folder.rungs)) - self._read):
            self._read.add(name)
            try:
                verdicts = [Verdict(**row) for row in read_parquet(self._folder.rungs / name).to_pylist()]
            except Damaged as error:
                self._folder.add_note(self._number, f"{error}, so ASHA goes on without that part of its history.")
                continue
            for verdict in verdicts:
                if verdict.trial_id in self._rivals:
                    self._rungs.setdefault(verdict.rung, {}).setdefault(verdict.trial_id, verdict)

    def goes_on(self, trial: str, rung: int, value: float) -> bool:
        """If it is among the best 1/reduction that have come to this rung. A trial that asks again hears the same."""
        self._catch_up()
        earlier = self._rungs.setdefault(rung, {})
        if trial not in earlier:
            sign = 1 if self._asha.mode == "min" else -1
            losses = [sign * each.value for each in earlier.values() if math.isfinite(each.value)]
            cutoff = float(np.quantile(losses, 1 / self._asha.reduction)) if losses else math.inf
            earlier[trial] = Verdict(trial, rung, value, math.isfinite(value) and sign * value <= cutoff)
            self._unpublished.append(earlier[trial])
        return earlier[trial].goes_on

    def publish(self, finished: list[Outcome]) -> None:
        """The new verdicts; and a note if one of these trials went unjudged for lack of the metric."""
        if verdicts := [verdict._asdict() for verdict in self._unpublished]:
            self._unpublished = []
            publish(
                self._folder.rungs / f"{secrets.token_hex(8)}.parquet", parquet_bytes(pa.Table.from_pylist(verdicts))
            )
        logged = (outcome.tables.get("steps") for outcome in finished if not outcome.error)
        if any(steps is None or not {"step", self._asha.metric} <= {*steps.column_names} for steps in logged):
            problem = f"Trials of {self._stage} logged no step with {self._asha.metric!r}, so ASHA could not stop them"
            self._folder.add_note(self._number, f"{problem}. Check asha.metric.")

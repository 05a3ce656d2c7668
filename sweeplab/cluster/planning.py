"""Choosing the next submission's work: the trials that have no result and are not under way. Writes nothing."""

import json
import os
import secrets
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from sweeplab.cluster.backend import backend
from sweeplab.cluster.demand import Demand, Layout
from sweeplab.cluster.scouts import SCOUTS, scouts_first
from sweeplab.cluster.watcher import Watcher
from sweeplab.sweep.code import Code
from sweeplab.sweep.errors import BadInput
from sweeplab.sweep.expansion import Expansion
from sweeplab.sweep.inputs import locate
from sweeplab.sweep.submission import Options, Process, Source, Submission
from sweeplab.sweep.survey import UNDER_WAY, Lineage


@dataclass(frozen=True)
class Request:
    """`directory` holds the user's modules."""

    sweep: Expansion
    source: Source
    directory: Path
    options: Options


def _check_still_runnable(name: str, trials: pa.Table, request: Request) -> None:
    """Refuse stored trials that today's code or input files would give another meaning."""
    stage, job = request.sweep.stages[name], request.sweep.job(name, request.directory)
    again = f"Submit {request.source.path.name} again to run new trials"
    if job.traits.version != stage.job_version:
        raise BadInput(f"the job was at version {stage.job_version}, and is now at {job.traits.version}. {again}.")
    for params in trials["trial_params"].to_pylist():
        try:
            job.parameters.arguments(params)
        except BadInput as error:
            raise BadInput(f"the job no longer takes {json.loads(params)}: {error} {again}.") from None
    for written, file in stage.inputs.items():
        file.verify(locate(written, request.source.path.parent))


class Plan:
    """`submission` lacks only the names of its tables. `trials` has the rows to run, by stage and in order."""

    def __init__(self, watcher: Watcher, request: Request) -> None:
        sweep, folder, self.request = request.sweep, watcher.folder, request
        self.code = Code(
            (name for stage in sweep.stages.values() for name in (stage.job, *stage.imports)), request.directory
        )
        self.survey = watcher.survey({name: Lineage.of(trials) for name, trials in sweep.trials.items()})
        if self.survey.doubts:
            remedy = f"Try again where it can be checked, or give it up with: sweeplab cancel {folder.argument}"
            raise BadInput(f"earlier work may still be running, but {self.survey.doubts[0]}. {remedy}")
        self.notes: list[str] = []
        self.trials: dict[str, pa.Table] = {}
        self.demands: dict[str, Demand] = {}
        self._stage_of: dict[str, str] = {}
        earlier, layout = self.survey.submissions, self._layout()
        self.submission = Submission(
            number=earlier[-1].number + 1 if earlier else 1,
            token=secrets.token_hex(4),
            name=sweep.name,
            folder=folder.root,
            source=request.source,
            code=self.code.name,
            options=request.options,
            submitter=Process.of(os.getpid()),
            stages={name: stage.model_copy() for name, stage in sweep.stages.items()},
            work=layout.work,
            allocation=layout.allocation,
        )
        if self.trials and (last := [each.code for each in earlier if each.work][-1:]) not in ([], [self.code.name]):
            self.notes.append(
                f"The code has changed, from {last[0]} to {self.code.name}. The column trial_code tells them apart."
            )

    def _workers_running(self, parent: str) -> list[str]:
        """The earlier workers that run a parent, if this submission's backend can wait for them."""
        (number, stage), on = self.survey.owners[parent], self.request.options.backend
        if self.survey.ledger.folder.submission(number).options.backend != on or backend(on).FOREGROUND:
            return []
        return [each.name for each in self.survey.activities[number].workers if each.stage == stage]

    def _choose(self, name: str) -> tuple[list[int], set[str], set[str]]:
        """The positions of the stage's trials to run, and the stages and earlier workers to wait for."""
        states, positions, stages, workers, deferred = self.survey.unfinished, [], set(), set(), 0
        for position, (trial, parent) in enumerate(zip(*self.survey.stages[name], strict=True)):
            if trial not in states or states[trial] in UNDER_WAY or trial in self._stage_of:
                continue
            if parent in self._stage_of:
                stages.add(self._stage_of[parent])
            elif parent in states:
                if states[parent] not in UNDER_WAY or not (earlier := self._workers_running(parent)):
                    deferred += 1
                    continue
                workers.update(earlier)
            self._stage_of[trial] = name
            positions.append(position)
        if deferred:
            self.notes.append(
                f"{name}: {deferred:,} trials have parents under way elsewhere. Resume when those are done."
            )
        return positions, stages, workers

    def _needs_scouts(self, name: str, count: int) -> bool:
        """Not where this very code has given the stage a result."""
        if count <= SCOUTS or self.request.sweep.stages[name].keep_going:
            return False
        same_code = {each.number for each in self.survey.submissions if each.code == self.code.name}
        return not any(
            part and part.submission in same_code for part in map(self.survey.ledger.done.get, self.survey.ids(name))
        )

    def _layout(self) -> Layout:
        request, ledger, details = self.request, self.survey.ledger, {}
        for name, stage in request.sweep.stages.items():
            (positions, stages, workers), ids = self._choose(name), self.survey.ids(name)
            if not positions:
                continue
            if scouts := SCOUTS * self._needs_scouts(name, len(positions)):
                positions = scouts_first(positions, ids, ledger)
            self.trials[name] = request.sweep.trials[name].take(positions)
            try:
                if stage.trials:  # Stored by an earlier submission, so not checked by this one's expansion.
                    _check_still_runnable(name, self.trials[name], request)
            except BadInput as error:
                raise BadInput(f"{request.source.path}: stages.{name}: {error}") from None
            exhausted = [limits for trial, limits in ledger.exhausted.items() if self._stage_of.get(trial) == name]
            self.demands[name] = Demand(name, stage, len(positions), ledger.mean_seconds(ids), exhausted)
            details[name] = {"scouts": scouts, "waits_for": sorted(stages), "waits_for_workers": sorted(workers)}
        if not details:
            return Layout({})
        try:
            demands, options = [*self.demands.values()], request.options
            work, allocation = backend(options.backend).place(ledger.folder, demands, options, self.notes.append)
        except BadInput as error:
            raise BadInput(f"{request.source.path}: {error}") from None
        return Layout({name: each.model_copy(update=details[name]) for name, each in work.items()}, allocation)

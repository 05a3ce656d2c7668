"""Making a submission: of the trials that have no result and are not under way, exactly once."""

import json
import os
import secrets
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa

from sweeplab.cluster.backend import backend
from sweeplab.cluster.watcher import Watcher
from sweeplab.sweep.code import Code
from sweeplab.sweep.errors import BadInput
from sweeplab.sweep.expansion import Expansion
from sweeplab.sweep.folder import Folder
from sweeplab.sweep.inputs import locate
from sweeplab.sweep.job import inspect_job
from sweeplab.sweep.status import UNDER_WAY, Lineage, Survey
from sweeplab.sweep.submission import Options, Process, Source, Stage, Submission, Work


def check_still_runnable(stage: Stage, trials: pa.Table, source: Source, code: Path) -> None:
    """Refuse stored trials that today's code or input files would give another meaning."""
    job = inspect_job(stage.job, code)
    again = f"Submit {source.path.name} again to run new trials"
    if job.traits.version != stage.job_version:
        raise BadInput(f"the job was at version {stage.job_version}, and is now at {job.traits.version}. {again}.")
    for params in trials["trial_params"].to_pylist():
        try:
            job.parameters.arguments(params)
        except BadInput as error:
            raise BadInput(f"the job no longer takes {json.loads(params)}: {error} {again}.") from None
    for written, file in stage.inputs.items():
        file.verify(locate(written, source.path.parent))


class _Plan:
    """The work of the next submission, given a survey."""

    def __init__(self, survey: Survey, options: Options) -> None:
        self._survey, self._options = survey, options
        self._stage_of: dict[str, str] = {}
        self.deferred = 0

    def _workers_running(self, parent: str) -> list[str]:
        """The earlier workers that run a parent, if this submission's backend can wait for them."""
        submission, stage = self._survey.owners[parent]
        if submission.options.on != self._options.on or backend(self._options.on).FOREGROUND:
            return []
        return [each.name for each in self._survey.activities[submission.number].workers if each.stage == stage]

    def add(self, name: str, lineage: Lineage) -> tuple[list[int], set[str], set[str]]:
        """The positions of the stage's trials to run, and the stages and earlier workers to wait for."""
        states, positions, stages, workers = self._survey.unfinished, [], set(), set()
        for position, (trial, parent) in enumerate(zip(*lineage, strict=True)):
            if trial not in states or states[trial] in UNDER_WAY or trial in self._stage_of:
                continue
            if parent in self._stage_of:
                stages.add(self._stage_of[parent])
            elif parent in states:
                if states[parent] not in UNDER_WAY or not (earlier := self._workers_running(parent)):
                    self.deferred += 1
                    continue
                workers.update(earlier)
            self._stage_of[trial] = name
            positions.append(position)
        return positions, stages, workers


class Submitter:
    """Raises BadInput before it writes anything. `code` is the directory of the user's modules."""

    def __init__(
        self,
        watcher: Watcher,
        sweep: Expansion,
        source: Source,
        code: Path,
        options: Options,
        say: Callable[[str], None],
    ) -> None:
        self._watcher, self._sweep, self._source, self._code, self._options = (watcher, sweep, source, code, options)
        self._say = say

    def _work(self, survey: Survey, lineages: dict[str, Lineage]) -> dict[str, tuple[Work, pa.Table]]:
        plan, planned = _Plan(survey, self._options), {}
        for name, stage in self._sweep.stages.items():
            positions, stages, workers = plan.add(name, lineages[name])
            if not positions:
                continue
            trials = self._sweep.trials[name].select(["trial_id", "trial_parent", "trial_params"]).take(positions)
            try:
                if stage.trials:  # Stored by an earlier submission, so not checked by this one's expansion.
                    check_still_runnable(stage, trials, self._source, self._code)
                work = backend(self._options.on).place(stage, len(positions), self._options)
            except BadInput as error:
                raise BadInput(f"{self._source.path}: stages.{name}: {error}") from None
            work.waits_for, work.waits_for_workers = sorted(stages), sorted(workers)
            planned[name] = work, trials
        if plan.deferred:
            self._say(
                f"{plan.deferred:,} trials have parents that are under way elsewhere. Resume when those are done."
            )
        return planned

    def _stored(self, folder: Folder, number: int, planned: dict[str, tuple[Work, pa.Table]], code: Code) -> Submission:
        folder.create()
        stages = {
            name: stage.model_copy(update={"trials": stage.trials or folder.add_trials(self._sweep.trials[name])})
            for name, stage in self._sweep.stages.items()
        }
        for name, (work, trials) in planned.items():
            whole = trials.num_rows == self._sweep.trials[name].num_rows
            work.trials = stages[name].trials if whole else folder.add_trials(trials)
        if planned:
            code.store(folder)
        return Submission(
            number=number,
            token=secrets.token_hex(4),
            name=self._sweep.name,
            folder=folder.root,
            source=self._source,
            code=code.name,
            options=self._options,
            submitter=Process.of(os.getpid()),
            stages=stages,
            work={name: work for name, (work, _) in planned.items()},
        )

    def publish(self) -> Submission | None:
        """The new submission, still to be launched. None if there is nothing to run or to record."""
        folder = self._watcher.folder
        code = Code((stage.job for stage in self._sweep.stages.values()), self._code)
        lineages = {
            name: Lineage(trials["trial_id"].to_pylist(), trials["trial_parent"].to_pylist())
            for name, trials in self._sweep.trials.items()
        }
        while True:  # Until no one else has taken the next number since we looked.
            survey = self._watcher.survey(lineages)
            if survey.doubts:
                remedy = f"Try again where it can be checked, or give it up with: sweeplab cancel {folder.argument}"
                raise BadInput(f"earlier work may still be running, but {survey.doubts[0]}. {remedy}")
            last = survey.submissions[-1] if survey.submissions else None
            submission = self._stored(folder, last.number + 1 if last else 1, self._work(survey, lineages), code)
            if last and not submission.work and (last.stages, last.source) == (submission.stages, self._source):
                return None
            if folder.add_submission(submission):
                break
        earlier = [each.code for each in survey.submissions if each.work]
        if submission.work and earlier and earlier[-1] != code.name:
            self._say(
                f"The code has changed, from {earlier[-1]} to {code.name}. The column trial_code tells them apart."
            )
        return submission

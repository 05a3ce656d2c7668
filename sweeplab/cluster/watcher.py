"""Finding out how a sweep stands: ask the backends first, and read the results second."""

import os
import time
from collections.abc import Callable

from sweeplab.cluster.backend import NoAnswer, backend
from sweeplab.sweep.folder import CANCELLED, LAUNCHED, Folder
from sweeplab.sweep.ledger import Ledger
from sweeplab.sweep.submission import Submission
from sweeplab.sweep.survey import Activity, Lineage, Survey

LONGEST_ASKING_SECONDS = 30  # Sites ask for no more than one query in this time from a program that polls.
STOPPING_SECONDS = 150


class Watcher:
    def __init__(self, folder: Folder) -> None:
        self.folder, self._ledger = folder, Ledger(folder)
        self._activities: dict[int, Activity] = {}
        self._lineages: dict[str, Lineage] = {}
        self._created, self._next_asking = time.monotonic(), 0.0

    def _is_ours(self, submission: Submission) -> bool:
        """The workers that a copied folder names belong to the original."""
        return not submission.folder.exists() or os.path.samefile(submission.folder, self.folder.root)

    def ask(self, submissions: list[Submission]) -> dict[int, Activity]:
        activities = {submission.number: Activity() for submission in submissions}
        by_backend: dict[str, list[Submission]] = {}
        for submission in submissions:
            if not submission.work or not self._is_ours(submission):
                continue
            by_backend.setdefault(submission.options.backend, []).append(submission)
            # Before the backend is asked, so that a worker which starts in between is not missed.
            if not self.folder.marked(submission.number, LAUNCHED):
                alive, activity = submission.submitter.alive(), activities[submission.number]
                activity.launching = bool(alive)
                if alive is None:
                    activity.unknown = f"submission {submission.number} was started on {submission.submitter.host}"
        for name, theirs in by_backend.items():
            try:
                for number, workers in backend(name).live_workers(self.folder, theirs).items():
                    activities[number].workers = workers
            except NoAnswer as error:
                for submission in theirs:
                    activities[submission.number].unknown = str(error)
        for number, activity in activities.items():
            if activity.unknown and self.folder.marked(number, CANCELLED):
                activity.unknown = None  # Whatever is left of it stops when it sees the marker.
        return activities

    def _lineage(self, trials: str) -> Lineage:
        if trials not in self._lineages:
            parents = self.folder.trials(trials, ["trial_parent"])["trial_parent"].to_pylist()
            self._lineages[trials] = Lineage(self.folder.trial_ids(trials), parents)
        return self._lineages[trials]

    def survey(self, stages: dict[str, Lineage] | None = None, *, fresh: bool = True) -> Survey:
        """The state of these trials, or of the current grid. Unless `fresh`, a recent answer may be reused."""
        submissions = self.folder.submissions()
        if stages is None:
            stages = {name: self._lineage(stage.trials) for name, stage in submissions[-1].stages.items()}
        done = self._ledger.refresh().done
        if all(trial in done for lineage in stages.values() for trial in lineage.ids):
            return Survey(self._ledger, submissions, {}, stages)
        now = time.monotonic()
        if fresh or now >= self._next_asking or any(each.number not in self._activities for each in submissions):
            self._activities = self.ask(submissions)
            self._next_asking = now + min(LONGEST_ASKING_SECONDS, 1 + (now - self._created) / 10)
        return Survey(self._ledger.refresh(), submissions, self._activities, stages)

    def wait(self, show: Callable[[Survey], object]) -> None:
        """Return when no trial is under way."""
        fresh = True
        while True:
            started = time.monotonic()
            survey = self.survey(fresh=fresh)
            show(survey)
            if not survey.under_way():
                if fresh:
                    return
                fresh = True  # An older answer may have missed a worker.
                continue
            fresh = False
            time.sleep(max(0.5, 10 * (time.monotonic() - started)))

    def cancel(self) -> list[str]:
        """Stop every worker, and wait while trials save their checkpoints. Returns what is left unsure."""
        submissions = self.folder.submissions()
        deadline, pause, doubts = time.monotonic() + STOPPING_SECONDS, 0.2, set()
        while active := {n: a for n, a in self.ask(submissions).items() if a.workers or a.launching or a.unknown}:
            for number, activity in active.items():
                self.folder.mark(number, CANCELLED)
                backend(self.folder.submission(number).options.backend).cancel(activity.workers)
                if activity.unknown:
                    doubts.add(f"Not confirmed, since {activity.unknown}. Workers stop when they next read the folder.")
            if time.monotonic() > deadline:
                return [*doubts, "Some workers are still stopping."]
            time.sleep(pause := min(1.5 * pause, 10))
        return sorted(doubts)

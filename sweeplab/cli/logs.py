"""The `logs` command."""

from sweeplab.cluster.ray import RAY
from sweeplab.cluster.watcher import Watcher
from sweeplab.sweep.errors import BadInput
from sweeplab.sweep.folder import Folder
from sweeplab.sweep.ledger import Ledger
from sweeplab.sweep.logs import trial_output, worker_output
from sweeplab.sweep.status import status

MOST_TRIALS = 10
LAST_LINES = 40


def _section(heading: str, text: str, last_lines: int | None = None) -> None:
    lines = text.rstrip().splitlines()
    if last_lines and len(lines) > last_lines:
        lines = [f"[{len(lines) - last_lines:,} earlier lines]", *lines[-last_lines:]]
    print(f"== {heading}", *lines, sep="\n")


def _trial(ledger: Ledger, trial: str, last_lines: int | None = None) -> None:
    sections = list(trial_output(ledger.folder, trial))
    for heading, text in sections:
        _section(heading, text, last_lines)
    failure = None if trial in ledger.done else ledger.failures.get(trial)
    if failure and not any(failure.error in text for _, text in sections):  # A crash cannot log its cause.
        _section(f"trial {trial} failed", failure.error)
    elif not sections:
        print(f"Trial {trial} has not started.")


def one_trial(folder: Folder, start: str) -> None:
    tables = {stage.trials for submission in folder.submissions() for stage in submission.stages.values()}
    matches = {trial for table in tables for trial in folder.trial_ids(table) if trial.startswith(start)}
    if len(matches) != 1:
        remedy = "`sweeplab status` names failed trials, and `sweeplab results` finished ones"
        raise BadInput(f"{len(matches)} trials of {folder.root} have an id that starts with {start!r}. {remedy}.")
    _trial(Ledger(folder).refresh(), matches.pop())


def overview(folder: Folder) -> None:
    """A trial for each cause of failure, and the running ones; or else the last to finish."""
    survey = Watcher(folder).survey()
    found = status(survey)
    trials = [cause.example for cause in found.failures]
    trials += [trial for stage in found.stages for trial in survey.in_state("running", stage)]
    for trial in trials[:MOST_TRIALS] or list(survey.ledger.done)[-MOST_TRIALS:]:
        _trial(survey.ledger, trial, LAST_LINES)
    for last in [] if found.finished else [each for each in survey.submissions if each.work][-1:]:
        logs = [
            (path, text)
            for stage in (RAY, *last.work)
            for path, text in worker_output(folder, last.number, stage)
            if text
        ]
        for path, text in logs[:MOST_TRIALS]:
            _section(f"worker log {path}", text, LAST_LINES)
    print(f"This is a selection. For all that one trial printed: sweeplab logs {folder.argument} TRIAL")

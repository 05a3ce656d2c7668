"""Publishing a plan as the next submission, which only one of several commands can do."""

from sweeplab.cluster.demand import Say
from sweeplab.cluster.planning import Plan, Request
from sweeplab.cluster.watcher import Watcher
from sweeplab.sweep.errors import BadInput
from sweeplab.sweep.folder import Folder
from sweeplab.sweep.job import importing_from
from sweeplab.sweep.submission import Submission


def _fetch(plan: Plan) -> None:
    """Download what the trials name, while there is a network to do it with."""
    request = plan.request
    for name, trials in plan.trials.items():
        for parameter, download in request.sweep.job(name, request.directory).traits.fetch.items():
            for value in trials[parameter].drop_null().unique().to_pylist() if parameter in trials.schema.names else ():
                try:
                    with importing_from(request.directory):
                        download(value)
                except Exception as error:
                    cause = " ".join(f"{type(error).__name__}: {error}".split())
                    problem = f"stages.{name}: {parameter}: {value!r} could not be fetched ({cause})"
                    raise BadInput(f"{request.source.path}: {problem}. Check the name and the network.") from None


def _store(folder: Folder, plan: Plan) -> None:
    """All that the submission refers to."""
    folder.create()
    for name, stage in plan.submission.stages.items():
        stage.trials = stage.trials or folder.add_trials(plan.request.sweep.trials[name])
    for name, work in plan.submission.work.items():
        work.trials = folder.add_trials(plan.trials[name].select(["trial_id", "trial_parent", "trial_params"]))
    if plan.trials:
        plan.code.store(folder)


def publish_submission(watcher: Watcher, request: Request, say: Say) -> Submission | None:
    """The new submission, still to be launched. None if there is nothing to run or to record.

    Raises BadInput before it writes anything.
    """
    while True:  # Until no one else has taken the next number since we looked.
        plan = Plan(watcher, request)
        submission, earlier = plan.submission, plan.survey.submissions
        _fetch(plan)
        _store(watcher.folder, plan)
        for damage in plan.survey.ledger.strike_damaged():
            say(f"{damage}, so the trials that go with it are redone.")
        unchanged = earlier and (earlier[-1].stages, earlier[-1].source) == (submission.stages, submission.source)
        if (idle := unchanged and not submission.work) or watcher.folder.add_submission(submission):
            for note in plan.notes:
                say(note)
            return None if idle else submission

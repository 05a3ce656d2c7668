"""The Tune experiments of a submission, one for each stage in turn. A Tune trial is one of our workers.

Each worker claims packs of trials from the sweep folder, so Tune's cost is paid once for each worker.
"""

import logging
import os
import sys
import time
from typing import Any

import pyarrow.fs
import ray
from ray import tune
from ray.tune.experiment import Trial

from sweeplab.cluster.invitations import JOIN_SECONDS
from sweeplab.cluster.ray import SCRATCH, actor
from sweeplab.cluster.ray.bundles import Amounts, capacity
from sweeplab.cluster.signals import ignore_stop_signals, when_input_ends
from sweeplab.sweep.folder import Folder
from sweeplab.sweep.logs import worker_log
from sweeplab.sweep.submission import Submission

RESTARTS = 3  # For a worker that is lost. It goes on with its own claims.
LOOKING_SECONDS = 1


def _nodes() -> list[Amounts]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


class _Watch(tune.Callback, tune.Stopper):
    """Ends an experiment whose remaining workers should not start, or could never be placed."""

    def __init__(self, folder: Folder, number: int, stage: str, bundles: list[Amounts]) -> None:
        self._folder, self._number, self._stage, self._bundles = folder, number, stage, bundles
        self._hopeless, self._next_look = False, 0.0

    def on_step_begin(self, iteration: int, trials: list[Trial], **_: Any) -> None:
        if time.monotonic() < self._next_look or any(trial.status == Trial.RUNNING for trial in trials):
            return
        self._next_look, self._hopeless = time.monotonic() + LOOKING_SECONDS, self._folder.called_off(self._number)
        if not self._hopeless and not capacity(self._bundles, _nodes()):
            self._hopeless = True
            note = f"Ray has lost nodes, and a trial of {self._stage} does not fit on the rest."
            self._folder.add_note(self._number, note)

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._hopeless


def _run_stage(folder: Folder, submission: Submission, stage: str, restarts: int) -> None:
    work, number = submission.work[stage], submission.number
    (logs := worker_log(folder, number, stage, 0).parent).mkdir(parents=True, exist_ok=True)
    space = {
        "command": [sys.executable, "-u", "-m", "sweeplab.cluster.ray.worker", str(folder.root), str(number), stage],
        "code": str(folder.code / submission.code),
        "logs": str(logs),
        "restarts": restarts,
        "worker": tune.grid_search(range(work.workers)),
    }
    watch, scratch = _Watch(folder, number, stage, work.bundles), folder.of_submission(number) / SCRATCH
    run = tune.RunConfig(
        name=f"{restarts}-{stage}",
        storage_path=str(scratch),  # Tune wants a folder that all nodes see.
        storage_filesystem=pyarrow.fs.LocalFileSystem(),
        failure_config=tune.FailureConfig(max_failures=RESTARTS),
        callbacks=[watch],
        stop=watch,
        verbose=0,
    )
    trainable = tune.with_resources(actor.run, tune.PlacementGroupFactory(work.bundles, strategy="STRICT_SPREAD"))
    settings = tune.TuneConfig(reuse_actors=True, trial_dirname_creator=lambda trial: trial.trial_id)
    if lost := tune.Tuner(trainable, param_space=space, tune_config=settings, run_config=run).fit().num_errors:
        folder.add_note(number, f"{lost} of the workers of {stage} were lost {RESTARTS + 1} times, and given up.")


def drive(folder: Folder, number: int, address: str, nodes: int, restarts: int) -> None:
    ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    ray.cloudpickle.register_pickle_by_value(actor)
    deadline = time.monotonic() + JOIN_SECONDS
    while len(ray.nodes()) < nodes and time.monotonic() < deadline and not folder.called_off(number):
        time.sleep(0.1)
    for stage in (submission := folder.submission(number)).work:
        if not folder.called_off(number):
            _run_stage(folder, submission, stage, restarts)


if __name__ == "__main__":
    ignore_stop_signals()
    when_input_ends(lambda: os._exit(0))  # Ray then ends the actors, and that stops their workers.
    drive(Folder(sys.argv[1]), int(sys.argv[2]), sys.argv[3], *map(int, sys.argv[4:]))
    os._exit(0)

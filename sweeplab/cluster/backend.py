"""What a backend does. Each is a module of this package, loaded by its name."""

import importlib
from collections.abc import Callable
from typing import Protocol, cast

from sweeplab.cluster.demand import Demand, Say
from sweeplab.sweep.errors import BadInput, suggestion
from sweeplab.sweep.folder import Folder
from sweeplab.sweep.submission import Options, Submission, Work
from sweeplab.sweep.survey import LiveWorker

BACKENDS = ("local", "slurm")


class NoAnswer(OSError):
    """A backend cannot tell whether workers are alive."""


class NotQueued(OSError):
    """A scheduler did not take all of a submission. What it took goes on, and `resume` submits the rest."""


class Backend(Protocol):
    FOREGROUND: bool  # Whether `launch` returns only when the work is over.

    def check_available(self) -> None:
        """Raises BadInput if nothing can be launched from this machine. It may still be able to plan."""

    def place(self, demands: list[Demand], options: Options, say: Say) -> dict[str, Work]:
        """Decide on each stage's workers. Raises BadInput, naming the stage, if they could never run."""

    def scripts(self, folder: Folder, submission: Submission) -> dict[str, str]:
        """What a scheduler would be handed, by stage."""

    def launch(self, folder: Folder, submission: Submission, tick: Callable[[], object]) -> None:
        """Start a published submission's workers, calling `tick` now and then while it takes time.

        Raises NotQueued if some could not be started.
        """

    def live_workers(self, folder: Folder, submissions: list[Submission]) -> dict[int, list[LiveWorker]]:
        """By submission number. Raises NoAnswer."""

    def cancel(self, workers: list[LiveWorker]) -> None:
        """End workers whose submission has been marked as cancelled."""


def backend(name: str) -> Backend:
    if name not in BACKENDS:
        raise BadInput(f"--on: there is no backend {name!r}. {suggestion(name, BACKENDS)}")
    return cast(Backend, importlib.import_module(f"sweeplab.cluster.{name}"))

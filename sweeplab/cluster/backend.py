"""What a backend does. Each is a module of this package, loaded by its name."""

import importlib
from collections.abc import Callable
from typing import Protocol, cast

from sweeplab.cluster.demand import Demand, Layout, Say
from sweeplab.sweep.folder import Folder
from sweeplab.sweep.submission import Options, Submission
from sweeplab.sweep.survey import LiveWorker


class NoAnswer(OSError):
    """A backend cannot tell whether workers are alive."""


class NotQueued(OSError):
    """A scheduler did not take all of a submission. What it took goes on, and `resume` submits the rest."""


class Backend(Protocol):
    FOREGROUND: bool  # Whether `launch` returns only when the work is over.

    def check_available(self) -> None:
        """Raises BadInput if nothing can be launched from this machine. It may still be able to plan."""

    def place(self, folder: Folder, demands: list[Demand], options: Options, say: Say) -> Layout:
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
    """By its name in `Options.backend`."""
    return cast(Backend, importlib.import_module(f"sweeplab.cluster.{name}"))

"""What a backend does. Each is a module of this package, loaded by its name."""

import importlib
from collections.abc import Callable
from typing import Protocol, cast

from sweeplab.sweep.errors import BadInput, suggestion
from sweeplab.sweep.folder import Folder
from sweeplab.sweep.status import LiveWorker
from sweeplab.sweep.submission import Options, Stage, Submission, Work

BACKENDS = ("local", "slurm")


class NoAnswer(OSError):
    """A backend cannot tell whether workers are alive."""


class Backend(Protocol):
    FOREGROUND: bool  # Whether `launch` returns only when the work is over.

    def place(self, stage: Stage, count: int, options: Options) -> Work:
        """Decide on the workers for this many trials. Raises BadInput if they could never run."""

    def launch(self, folder: Folder, submission: Submission, tick: Callable[[], object]) -> None:
        """Start a published submission's workers, calling `tick` now and then while it takes time."""

    def live_workers(self, folder: Folder, submissions: list[Submission]) -> dict[int, list[LiveWorker]]:
        """By submission number. Raises NoAnswer."""

    def cancel(self, workers: list[LiveWorker]) -> None:
        """End workers whose submission has been marked as cancelled."""


def backend(name: str) -> Backend:
    if name not in BACKENDS:
        raise BadInput(f"--on: there is no backend {name!r}. {suggestion(name, BACKENDS)}")
    return cast(Backend, importlib.import_module(f"sweeplab.cluster.{name}"))

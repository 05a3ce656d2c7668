"""The signals that ask a worker to stop."""

import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType

TIME_LIMIT_WARNING = signal.SIGUSR2
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, TIME_LIMIT_WARNING)


def ignore_stop_signals() -> None:
    """For all but the worker that leads, since SLURM signals every process of a job at once.

    A handler that does nothing, because SIG_IGN would be passed on to the programs that a job runs.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)


def restore_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def when_input_ends(act: Callable[[], object]) -> None:
    """Whoever started this process closes its input to stop it, and so does their death."""
    threading.Thread(target=lambda: (os.read(0, 1), act()), daemon=True).start()


class StopFlag:
    """Set by any stop signal. The handler does nothing else."""

    def __init__(self) -> None:
        self.since: float | None = None
        self.signals: set[int] = set()
        for number in STOP_SIGNALS:
            signal.signal(number, self.set)

    def set(self, number: int = signal.SIGTERM, frame: FrameType | None = None) -> None:
        self.since = self.since or time.monotonic()
        self.signals.add(number)

    def __bool__(self) -> bool:
        return self.since is not None
